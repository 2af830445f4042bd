package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"lockstep/internal/excerpt"
	"lockstep/internal/permanent"
	"lockstep/model/modelfile"
)

// The names under which Transformers saves weights. SingleFile wins when a
// folder has both.
const (
	SingleFile = "model.safetensors"
	IndexFile  = "model.safetensors.index.json"
)

// Index maps the name of each tensor to the file that holds it.
type Index map[string]string

// ReadIndex reads IndexFile in dir. Every file name in the result is a clean
// relative path that stays inside dir and ends in .safetensors. The check is on
// names alone, because the Hugging Face cache links every file to another folder.
func ReadIndex(dir string) (Index, error) {
	path := filepath.Join(dir, IndexFile)
	text, err := modelfile.Read(path)
	if err != nil {
		return nil, err
	}
	var doc struct {
		WeightMap Index `json:"weight_map"`
	}
	if err := json.Unmarshal(text, &doc); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w; delete it and fetch the model again", path, err)
	}
	if len(doc.WeightMap) == 0 {
		return nil, fmt.Errorf("%s has no weight_map; save the model again", path)
	}
	for tensor := range doc.WeightMap {
		if !printable(tensor) {
			return nil, fmt.Errorf("%s is damaged: it names the tensor %s; delete it and fetch the model again", path, excerpt.Quote(tensor))
		}
	}
	for _, name := range doc.WeightMap.Files() {
		if !filepath.IsLocal(name) || filepath.Clean(name) != name || !printable(name) {
			return nil, fmt.Errorf("%s names %s, which is not a plain path inside the model's folder", path, excerpt.Quote(name))
		}
		if !strings.HasSuffix(name, ".safetensors") {
			return nil, fmt.Errorf("%s names %q, which is not a safetensors file; %s", path, name, convertAdvice)
		}
	}
	return doc.WeightMap, nil
}

// Files lists the distinct files in sorted order.
func (x Index) Files() []string { return slices.Compact(slices.Sorted(maps.Values(x))) }

// Missing lists the weight files that dir lacks. With no readable index, that is SingleFile.
func Missing(dir string) []string {
	has := func(name string) bool {
		_, err := os.Stat(filepath.Join(dir, name))
		return err == nil
	}
	if has(SingleFile) {
		return nil
	}
	index, err := ReadIndex(dir)
	if err != nil {
		return []string{SingleFile}
	}
	return slices.DeleteFunc(index.Files(), has)
}

// ErrGGUF refuses llama.cpp's format, however it was named.
var ErrGGUF = permanent.Usage(errors.New("GGUF weights are not supported; use the model's FP8 or W4A16 release, " +
	"or its original one with --quantization int8"))

const convertAdvice = "convert the model by loading it in Transformers and calling save_pretrained"

// findFiles lists the weight files in dir. The index is nil for a single file.
func findFiles(dir string) ([]string, Index, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, fmt.Errorf("read model folder: %w", err)
	}
	if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == SingleFile }) {
		return []string{SingleFile}, nil, nil
	}
	index, err := ReadIndex(dir)
	if !errors.Is(err, fs.ErrNotExist) {
		return index.Files(), index, err
	}
	return nil, nil, explainNoWeights(dir, entries)
}

func explainNoWeights(dir string, entries []fs.DirEntry) error {
	var pickle string
	for _, e := range entries {
		switch name := e.Name(); filepath.Ext(name) {
		case ".safetensors":
			return fmt.Errorf("%s has %s but neither %s nor %s; copy the whole model again", dir, excerpt.Line(name), SingleFile, IndexFile)
		case ".gguf":
			return fmt.Errorf("%s: %w", filepath.Join(dir, excerpt.Line(name)), ErrGGUF)
		case ".bin", ".pt", ".pth", ".ckpt":
			if pickle == "" {
				pickle = excerpt.Line(name)
			}
		}
	}
	if pickle != "" {
		return fmt.Errorf("%s is a pickle, which can run code when loaded, and only safetensors are read; %s",
			filepath.Join(dir, pickle), convertAdvice)
	}
	return fmt.Errorf("%s has neither %s nor %s; name the folder that holds the model's weights", dir, SingleFile, IndexFile)
}
