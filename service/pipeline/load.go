package pipeline

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Load reads pipelines from files, and from the .yaml, .yml and .json files of folders. Their stages may use only the given models.
func Load(paths, models []string) (map[string]*Pipeline, error) {
	pipelines, sources := map[string]*Pipeline{}, map[string]string{}
	for _, path := range paths {
		files, err := filesAt(path)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			data, err := os.ReadFile(file)
			if err != nil {
				return nil, fmt.Errorf("read a pipeline: %w", err)
			}
			parsed, err := Parse(file, data, models)
			if err != nil {
				return nil, err
			}
			for _, p := range parsed {
				if pipelines[p.Name] != nil {
					return nil, fmt.Errorf("%s: a pipeline in %s has the name %s already", file, sources[p.Name], p.Name)
				}
				pipelines[p.Name], sources[p.Name] = p, file
			}
		}
	}
	return pipelines, nil
}

func filesAt(path string) (files []string, err error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, nil
	}
	entries, err := os.ReadDir(path)
	for _, e := range entries {
		if !e.IsDir() && e.Name()[0] != '.' && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(e.Name()))) {
			files = append(files, filepath.Join(path, e.Name()))
		}
	}
	if err == nil && files == nil {
		err = fmt.Errorf("%s holds no .yaml, .yml or .json file", path)
	}
	return files, err
}

// Parse reads and checks the pipelines of one file, in Lockstep's format or LightX2V's. An error gives the place.
func Parse(file string, data []byte, models []string) (all []*Pipeline, err error) {
	r := &reader{file: file}
	documents, err := r.documents(data)
	if err != nil {
		return nil, err
	}
	for _, document := range documents {
		if fields := r.fields(document, "a pipeline"); fields["data"] != nil && fields["stages"] == nil {
			all = append(all, r.lightX2V(document)...)
		} else {
			all = append(all, r.pipeline(document, models))
		}
	}
	if r.err != nil {
		return nil, r.err
	}
	return all, nil
}
