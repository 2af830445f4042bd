package tablefile

import (
	"context"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"

	"lockstep/internal/blob"
)

const (
	s3Scheme  = "s3://"
	wildcards = "*?["
)

// IsOneFile reports whether a path is neither a folder, nor a glob, nor in S3.
func IsOneFile(path string) bool {
	if info, err := os.Stat(path); err == nil {
		return !info.IsDir()
	}
	return !strings.HasPrefix(path, s3Scheme) && !strings.ContainsAny(path, wildcards)
}

// locate lists the files of each path in turn, and those of a folder or a glob by name.
func locate(ctx context.Context, s Source) (files []*file, err error) {
	seen := map[string]bool{}
	for _, path := range s.Paths {
		var found []*file
		if strings.HasPrefix(path, s3Scheme) {
			found, err = locateInS3(ctx, path)
		} else {
			found, err = locateOnDisk(path, s.Skip)
		}
		if err != nil {
			return nil, errors.Join(ctx.Err(), refuse("cannot read the input: %w", err))
		} else if len(found) == 0 {
			return nil, refuse("the input %s has no file that ends in .parquet, .csv, .tsv or .jsonl", path)
		}
		for _, f := range found {
			name, _ := filepath.Abs(f.name) // without one, no relative path opens
			if seen[name] {
				return nil, refuse("the inputs name %s twice, so its rows would be answered twice", f.name)
			}
			seen[name] = true
		}
		files = append(files, found...)
	}
	return files, nil
}

func locateOnDisk(pattern string, skip func(string) bool) (files []*file, err error) {
	paths, globbed := []string{pattern}, false
	if _, err := os.Stat(pattern); err != nil && strings.ContainsAny(pattern, wildcards) {
		globbed = true
		if paths, err = filepath.Glob(pattern); err != nil {
			return nil, err
		} else if len(paths) == 0 {
			return nil, errors.New("no file matches " + pattern)
		}
	}
	for _, root := range paths {
		if globbed && (isAside(filepath.Base(root)) || skip != nil && skip(root)) {
			continue
		}
		info, err := os.Stat(root)
		switch {
		case err != nil:
			return nil, err
		case info.IsDir():
			below, err := walk(root, "", skip, 0)
			if err != nil {
				return nil, err
			}
			files = append(files, below...)
		case !info.Mode().IsRegular():
			return nil, errors.New(root + " is a pipe or a device, which must be the only input")
		default:
			files = append(files, &file{name: root, info: info})
		}
	}
	for _, f := range files {
		f.keys = folderKeys(pattern, f.name)
	}
	return files, nil
}

// walk follows links, as a Hugging Face snapshot has for every file.
func walk(root, below string, skip func(string) bool, depth int) (files []*file, err error) {
	const deepest = 32
	if depth > deepest {
		return nil, errors.New(root + " has folders nested too deeply, or a link that leads back to it")
	}
	entries, err := fs.ReadDir(os.DirFS(root), path.Clean(below))
	for _, e := range entries {
		relative := path.Join(below, e.Name())
		name := filepath.Join(root, relative)
		if isAside(e.Name()) || skip != nil && skip(name) {
			continue
		}
		info, err := os.Stat(name)
		if format, _ := FormatOf(name); format != 0 && err != nil {
			return nil, err
		} else if format != 0 && info.Mode().IsRegular() {
			files = append(files, &file{name: name, info: info})
		} else if err == nil && info.IsDir() {
			more, err := walk(root, relative, skip, depth+1)
			if err != nil {
				return nil, err
			}
			files = append(files, more...)
		}
	}
	return files, err
}

// isAside reports whether a name is hidden, or marks bookkeeping such as Spark's _SUCCESS.
func isAside(name string) bool {
	return strings.HasPrefix(name, ".") || strings.HasPrefix(name, "_") && !strings.Contains(name, "=")
}

func locateInS3(ctx context.Context, address string) (files []*file, err error) {
	prefix, globbed := address, strings.ContainsAny(address, wildcards)
	if globbed {
		prefix = address[:strings.IndexAny(address, wildcards)]
	}
	objects, err := blob.List(ctx, prefix)
	if i := slices.IndexFunc(objects, func(o blob.Object) bool { return o.URL == address && o.Size > 0 }); i >= 0 {
		return []*file{{name: address, object: &objects[i]}}, nil
	}
	for i, o := range objects {
		f := &file{name: o.URL, object: &objects[i], keys: folderKeys(address, o.URL)}
		relative, inFolder := strings.CutPrefix(o.URL, strings.TrimSuffix(address, "/")+"/")
		if matches, _ := path.Match(address, o.URL); globbed && matches && !isAside(path.Base(o.URL)) {
			files = append(files, f)
		} else if format, _ := FormatOf(o.URL); inFolder && format != 0 && !slices.ContainsFunc(strings.Split(relative, "/"), isAside) {
			files = append(files, f)
		}
	}
	return files, err
}

// folderKey is a column that Hive's layout keeps in a folder's name.
type folderKey struct{ name, value string }

const nullKey = "__HIVE_DEFAULT_PARTITION__"

// folderKeys reads the folders of a file that come after the fixed start of the folder or the glob that led to it.
func folderKeys(pattern, name string) (keys []folderKey) {
	fixed, folders := strings.Split(path.Clean(pattern), "/"), strings.Split(path.Clean(name), "/")
	for folders = folders[:len(folders)-1]; len(fixed) > 0 && len(folders) > 0 && fixed[0] == folders[0]; {
		fixed, folders = fixed[1:], folders[1:]
	}
	for _, folder := range folders {
		if name, value, ok := strings.Cut(folder, "="); ok {
			if unescaped, err := url.PathUnescape(value); err == nil {
				value = unescaped
			}
			keys = append(keys, folderKey{name, value})
		}
	}
	return keys
}

func (f *file) keyArray(name string, rows int) arrow.Array {
	value := f.keys[slices.IndexFunc(f.keys, func(k folderKey) bool { return k.name == name })].value
	b := array.NewStringBuilder(heap)
	if value == nullKey {
		b.AppendNulls(rows)
	} else {
		b.AppendValues(slices.Repeat([]string{value}, rows), nil)
	}
	return b.NewArray()
}
