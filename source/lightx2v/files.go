package lightx2v

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"lockstep/source/staging"
)

// resolveFiles leaves only what is stored in Inputs and Outputs, and returns the inputs that are directories.
// A directory's members become inputs too. A live stream is no file: its address is in the params.
func (s *subtask) resolveFiles() (folders []string) {
	var params map[string]json.RawMessage
	var members map[string][]string
	_ = json.Unmarshal(s.Params, &params) // the runner refuses what is no object
	_ = json.Unmarshal(params["extra_inputs"], &members)
	for _, declared := range []map[string]string{s.Inputs, s.Outputs} {
		for name := range declared {
			var given struct{ Type string }
			if json.Unmarshal(params[name], &given) == nil && given.Type == "stream" {
				delete(declared, name)
			}
		}
	}
	for folder, names := range members {
		if s.Inputs[folder] == "" || len(names) == 0 {
			continue
		}
		folders = append(folders, folder)
		// The server names a list of images as it would one, with an extension, which it gives to each member too.
		key := s.Task + "-" + folder
		extension, _ := strings.CutPrefix(s.Inputs[folder], key)
		if extension != path.Ext(s.Inputs[folder]) {
			extension = ""
		}
		s.Inputs[folder] = key
		for _, name := range names {
			// A task's owner writes the params, and must not name another task's file.
			if file, ok := strings.CutPrefix(name, folder+"/"); ok && s.Inputs[name] == "" && filepath.IsLocal(file) {
				s.Inputs[name] = s.Task + "-" + name + extension
			}
		}
	}
	return folders
}

// files is staging.Files for LightX2V's layout, in which an OBJECT has its tensors and images beside it.
type files struct {
	*store
	queue *queue
}

func (f files) Get(ctx context.Context, file staging.File, to string) error {
	if l := f.queue.find(file.ID); l != nil && slices.Contains(l.folders, file.Name) {
		return os.MkdirAll(to, 0o700)
	}
	if err := f.download(ctx, file.Key, to); err != nil {
		return err
	}
	return moveLeaves(ctx, file.Key, to, f.download)
}

// Put stores the leaves first, so that no reader finds an object without them.
func (f files) Put(ctx context.Context, file staging.File, from string) error {
	upload := func(ctx context.Context, key, path string) error {
		return f.upload(ctx, key, path, f.queue.fence(file.ID))
	}
	if err := moveLeaves(ctx, file.Key, from, upload); err != nil {
		return err
	}
	return upload(ctx, file.Key, from)
}

// WithoutLeaves is for a server that moves only declared files. It refuses an OBJECT that would lose its leaves there.
type WithoutLeaves struct{ staging.Files }

// Put implements staging.Files.
func (w WithoutLeaves) Put(ctx context.Context, file staging.File, from string) error {
	beside, _ := os.ReadDir(filepath.Dir(from)) // Put tells of a folder that cannot be read
	// Most outputs have nothing beside them that could be a leaf, and need not be read.
	if slices.ContainsFunc(beside, func(e os.DirEntry) bool { return e.Name() != file.Key && strings.HasPrefix(e.Name(), file.Key) }) {
		if err := moveLeaves(ctx, file.Key, from, func(_ context.Context, leaf, _ string) error {
			return fmt.Errorf("it refers to %q, and this server moves only declared files; write it with the Python helper's save_object, or as one file", leaf)
		}); err != nil {
			return err
		}
	}
	return w.Files.Put(ctx, file, from)
}

func moveLeaves(ctx context.Context, key, local string, move func(ctx context.Context, key, path string) error) error {
	text, err := readIfObject(local, path.Base(key))
	if err != nil {
		return err
	}
	for _, leaf := range leaves(text, path.Base(key)) {
		if strings.Contains(leaf, "/") {
			return fmt.Errorf("it refers to %q, which is not beside it", leaf)
		}
		if err := move(ctx, path.Join(path.Dir(key), leaf), filepath.Join(filepath.Dir(local), leaf)); err != nil {
			return err
		}
	}
	return nil
}

// mostObjectBytes bounds the JSON of an object with leaves, which is read whole.
const mostObjectBytes = 64 << 20

// plainStart is as much of a name as JSON spells in only one way.
var plainStart = regexp.MustCompile(`^[\w.-]*`)

// readIfObject returns nothing of a file that cannot be an object of that name with leaves. A subtask does not say what types its files have.
func readIfObject(path, name string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	r := bufio.NewReaderSize(file, 64<<10)
	head, _ := r.Peek(r.Size()) // a short file has less
	if head = bytes.TrimSpace(head); len(head) == 0 || !strings.Contains(`{["`, string(head[:1])) {
		return nil, nil
	}
	found, size, err := search(r, `"`+plainStart.FindString(name), `.pt"`, `.png"`)
	switch {
	case err != nil || !found[0] || !found[1] && !found[2]:
		return nil, err
	case size > mostObjectBytes:
		return nil, fmt.Errorf("it names files beside it, and its JSON is over %d MiB", mostObjectBytes>>20)
	}
	return io.ReadAll(io.NewSectionReader(file, 0, size))
}

// search reads r to its end in little memory, and reports which of the short phrases it holds, and its size.
func search(r *bufio.Reader, phrases ...string) (found []bool, size int64, err error) {
	found = make([]bool, len(phrases))
	for {
		window, err := r.Peek(r.Size())
		for i, phrase := range phrases {
			found[i] = found[i] || bytes.Contains(window, []byte(phrase))
		}
		if errors.Is(err, io.EOF) {
			return found, size + int64(len(window)), nil
		} else if err != nil {
			return nil, 0, err
		}
		const overlap = 256                      // longer than a file's name
		n, _ := r.Discard(len(window) - overlap) // they are in its buffer
		size += int64(n)
	}
}

// leaves lists the files that an object of that name refers to: each string that is the name which its place implies.
func leaves(text []byte, name string) (found []string) {
	if !bytes.Contains(text, []byte(`.pt"`)) && !bytes.Contains(text, []byte(`.png"`)) {
		return nil
	}
	// Python writes NaN and Infinity, which are not JSON.
	text = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|Infinity`).ReplaceAllFunc(text, func(token []byte) []byte {
		if token[0] == '"' {
			return token
		}
		return []byte("0")
	})
	var object any
	if json.Unmarshal(text, &object) != nil {
		return nil
	}
	var visit func(value any, place []byte)
	visit = func(value any, place []byte) {
		switch v := value.(type) {
		case map[string]any:
			for key, member := range v {
				visit(member, append(append(place, '-'), key...))
			}
		case []any:
			for i, member := range v {
				visit(member, strconv.AppendInt(append(place, '-'), int64(i), 10))
			}
		case string:
			if kind := path.Ext(v); (kind == ".pt" || kind == ".png") && v[:len(v)-len(kind)] == string(place) {
				found = append(found, v)
			}
		}
	}
	visit(object, []byte(name))
	slices.Sort(found)
	return found
}
