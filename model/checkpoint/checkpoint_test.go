package checkpoint

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
)

// stored is a tensor to be written to a test file.
type stored struct {
	name, dtype string
	shape       []int
	data        []byte
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

var (
	embed = stored{"embed", "BF16", []int{3, 5}, noise(1, 30)}
	norm  = stored{"norm", "F32", []int{5}, noise(2, 20)}
	head  = stored{"head", "F16", []int{5, 3}, noise(3, 30)}
	quant = stored{"quant", "F8_E4M3", []int{2, 2}, noise(4, 4)}
)

func frame(header string, data []byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func encode(tensors ...stored) []byte {
	header := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	var data []byte
	for _, t := range tensors {
		header[t.name] = map[string]any{"dtype": t.dtype, "shape": t.shape, "data_offsets": []int{len(data), len(data) + len(t.data)}}
		data = append(data, t.data...)
	}
	text, _ := json.Marshal(header)
	return frame(string(text), data)
}

func encodeIndex(x Index) []byte {
	text, _ := json.Marshal(map[string]any{"metadata": map[string]int{"total_size": 1}, "weight_map": x})
	return text
}

type files map[string][]byte

func single(tensors ...stored) files { return files{SingleFile: encode(tensors...)} }

func sharded() files {
	return files{
		IndexFile:       encodeIndex(Index{"embed": "a.safetensors", "norm": "b.safetensors", "head": "b.safetensors"}),
		"a.safetensors": encode(embed),
		"b.safetensors": encode(head, norm),
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

func (fs files) write(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, data := range fs {
		must(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	return dir
}

func open(t *testing.T, dir string) *Checkpoint {
	t.Helper()
	c, err := Open(dir)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func TestMatrixViewsTheStoredBytes(t *testing.T) {
	linked := t.TempDir()
	blobs := sharded().write(t)
	for name := range sharded() {
		must(t, os.Symlink(filepath.Join(blobs, name), filepath.Join(linked, name)))
	}
	staleCopy := sharded()
	staleCopy["a.safetensors"] = encode(embed, stored{"norm", "F32", []int{5}, noise(9, 20)})
	staleIndex := single(embed, norm, head)
	staleIndex[IndexFile] = encodeIndex(Index{"embed": "gone.safetensors"})

	for name, dir := range map[string]string{
		"one file":                   single(embed, norm, head).write(t),
		"shards":                     sharded().write(t),
		"links to blobs":             linked,
		"the index picks a copy":     staleCopy.write(t),
		"one file outranks an index": staleIndex.write(t),
	} {
		t.Run(name, func(t *testing.T) {
			c := open(t, dir)
			if got := c.Names(); !slices.Equal(got, []string{"embed", "head", "norm"}) || !c.Has("norm") || c.Has("__metadata__") {
				t.Errorf("Names() = %v", got)
			}
			for shape, want := range map[device.Shape]stored{
				device.Dense(device.BF16, 3, 5): embed,
				device.Dense(device.F32, 1, 5):  norm,
				device.Dense(device.F16, 5, 3):  head,
			} {
				m, err := c.Matrix(want.name, shape.Rows, shape.Cols)
				must(t, err)
				if m.Shape != shape || !bytes.Equal(m.Flat().Row(0), want.data) {
					t.Errorf("%s = %v, want %v %v", want.name, m, shape, want.data)
				}
			}
		})
	}
}

func TestMatrixRefuses(t *testing.T) {
	c := open(t, single(embed, norm, quant, stored{"cube", "F16", []int{1, 3, 5}, noise(5, 30)}).write(t))
	for _, tc := range []struct {
		name       string
		rows, cols int
		want       string
	}{
		{"absent", 1, 1, "no tensor"},
		{"embed", 5, 3, "shape [3 5], not [5 3]"},
		{"norm", 5, 1, "shape [5], not [5 1]"},
		{"cube", 3, 5, "shape [1 3 5]"},
		{"quant", 2, 2, "F8_E4M3"},
	} {
		_, err := c.Matrix(tc.name, tc.rows, tc.cols)
		wantError(t, err, tc.name, tc.want)
	}
}

func TestOpenRefuses(t *testing.T) {
	with := func(name string, data []byte) files {
		fs := sharded()
		fs[name] = data
		return fs
	}
	naming := func(file string) files { return with(IndexFile, encodeIndex(Index{"embed": file})) }
	pointer := []byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
	twice := with("a.safetensors", encode(embed, quant))
	twice["b.safetensors"] = encode(head, norm, quant)
	for name, tc := range map[string]struct {
		files files
		want  []string
	}{
		"no weights":       {files{"config.json": nil}, []string{"neither " + SingleFile}},
		"pickle":           {files{"pytorch_model.bin": nil, "training_args.bin": nil}, []string{"pytorch_model.bin is a pickle"}},
		"pickle in index":  {naming("pytorch_model.bin"), []string{"pytorch_model.bin", "not a safetensors"}},
		"no index":         {files{"a.safetensors": nil, "a.bin": nil}, []string{"has a.safetensors but neither"}},
		"lfs pointer":      {with("b.safetensors", pointer), []string{"b.safetensors is a git-lfs pointer"}},
		"cut shard":        {with("b.safetensors", encode(head, norm)[:200]), []string{"b.safetensors is truncated"}},
		"web page":         {files{SingleFile: []byte("<!DOCTYPE html>")}, []string{SingleFile, "DOCTYPE"}},
		"missing shard":    {naming("c.safetensors"), []string{"c.safetensors", "whole model"}},
		"missing tensor":   {with("b.safetensors", encode(head)), []string{"b.safetensors lacks tensor norm"}},
		"ambiguous tensor": {twice, []string{"quant is in both"}},
		"parent folder":    {naming("../a.safetensors"), []string{"inside the model's folder"}},
		"through a link":   {naming("link/../a.safetensors"), []string{"inside the model's folder"}},
		"absolute path":    {naming(filepath.Join(sharded().write(t), "a.safetensors")), []string{"inside the model's folder"}},
		"broken index":     {with(IndexFile, []byte("{")), []string{IndexFile + " is damaged"}},
		"empty index":      {with(IndexFile, []byte("{}")), []string{"no weight_map"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := tc.files.write(t)
			_, err := Open(dir)
			wantError(t, err, tc.want...)
			mappings, err := os.ReadFile("/proc/self/maps")
			must(t, err)
			if bytes.Contains(mappings, []byte(dir)) {
				t.Error("a file is still mapped")
			}
		})
	}
}

// residentKiB is how much of the first file's mapping is in the resident set.
func residentKiB(t *testing.T, c *Checkpoint) (kib int) {
	t.Helper()
	smaps, err := os.ReadFile("/proc/self/smaps")
	must(t, err)
	match := regexp.MustCompile(fmt.Sprintf(`(?ms)^%x-.*?^Rss: *(\d+)`, address(c.files[0].data))).FindSubmatch(smaps)
	if match == nil {
		t.Fatal("the file is not mapped")
	}
	_, err = fmt.Sscan(string(match[1]), &kib)
	must(t, err)
	return kib
}

func TestReleaseDropsResidentPages(t *testing.T) {
	const rows, cols = 1500, 1001
	big := stored{"big", "F32", []int{rows, cols}, noise(6, rows*cols*4)}
	c := open(t, single(norm, big, head).write(t))
	m, err := c.Matrix("big", rows, cols)
	must(t, err)
	read := func() {
		t.Helper()
		if !bytes.Equal(m.Flat().Row(0), big.data) {
			t.Fatal("wrong content")
		}
	}
	if kib := residentKiB(t, c); kib != 0 {
		t.Errorf("%d KiB resident before any read", kib)
	}
	read()
	if kib := residentKiB(t, c); kib < len(big.data)/1024 {
		t.Errorf("only %d KiB resident after reading everything", kib)
	}
	c.Release(m.RowRange(0, 700))
	c.Release(m.RowRange(700, rows).ColRange(1, cols))
	if kib := residentKiB(t, c); kib != 0 {
		t.Errorf("%d KiB resident after Release", kib)
	}

	// Dropping heap pages would zero them.
	heap := bytes.Clone(big.data)
	c.Release(device.HostTensor(m.Shape, heap))
	c.Release(m.RowRange(rows, rows))
	if !bytes.Equal(heap, big.data) {
		t.Error("Release damaged memory that is not the checkpoint's")
	}
	read()
}
