package batchfile

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Check makes the checks of Open that cost nothing and change nothing, so that a
// wrong path is refused before a model is downloaded.
func Check(o Options) error {
	_, err := checkPaths(o)
	return err
}

// CheckInput refuses an input that is neither a readable file nor a stream, which it leaves unread.
func CheckInput(path string) (err error) {
	if !isInputStream(path) {
		_, err = checkInput(path)
	}
	return err
}

// checkPaths returns the output's path with links resolved, so that all names of
// one output share a lease, and a link is written through rather than replaced.
func checkPaths(o Options) (out string, err error) {
	if o.Rows != nil {
		return checkOutput(o.Store)
	}
	in, err := checkInput(cmp.Or(o.Spool.Input, o.Input))
	if err != nil || o.Streamed() {
		return "", err
	}
	if out, err = checkOutput(o.Output); err != nil {
		return "", err
	}
	if info, err := os.Stat(out); err == nil && os.SameFile(in, info) {
		return "", refuse("the output %s is the input file; choose another output", o.Output)
	}
	for _, owned := range []string{out + partialSuffix, out + leaseSuffix} {
		if within(o.Input, owned) {
			return "", refuse("the input %s lies in %s, which is removed when the job ends; move the input or choose another output", o.Input, owned)
		}
	}
	return out, nil
}

func checkInput(path string) (fs.FileInfo, error) {
	if path == "" {
		return nil, refuse("no input file is named; give one with -i")
	}
	info, err := os.Stat(path)
	switch {
	case isDescriptor(path):
		return nil, refuse("the input %q is standard input or a pipe, which only the process that was given it can read; save it to a file", path)
	case err != nil:
		return nil, refuse("cannot read the input: %w", err)
	case !info.Mode().IsRegular():
		return nil, refuse("the input %s is %s; name a JSONL file", path, kindOf(info))
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, refuse("cannot read the input: %w", err)
	}
	return info, file.Close()
}

func checkOutput(path string) (string, error) {
	out, err := CheckPlace(path)
	if extension := strings.ToLower(filepath.Ext(path)); err == nil && slices.Contains(otherFormats, extension) && !holdsResults(out) {
		return "", refuse("the output of a file of requests is plain JSONL, so %s must not end in %s; name it .jsonl, or give a table and --template", path, extension)
	}
	return out, err
}

// CheckPlace refuses a path at which no output of any format can be written, and returns it with links resolved.
func CheckPlace(path string) (string, error) {
	switch {
	case path == "":
		return "", refuse("no output file is named; give one with -o")
	case isDescriptor(path):
		return "", refuse("the output %q is standard output or a pipe, which only the process that was given it can write; name a file", path)
	case strings.HasSuffix(path, "/"):
		return "", refuse("the output %s is a folder; name a file", path)
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", refuse("the output %s is %s; name a file", path, kindOf(info))
	}
	out, err := resolve(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", refuse("the folder of the output %s does not exist; create it first", path)
	}
	if err != nil {
		return "", refuse("cannot use the output %s: %w", path, err)
	}
	if err := unix.Access(filepath.Dir(out), unix.W_OK|unix.X_OK); err != nil {
		return "", refuse("cannot write in %s, the folder of the output: %w", filepath.Dir(out), err)
	}
	// The longest name derived from the output's, a claim on the lease, must fit in 255 bytes.
	if longest := 200; len(filepath.Base(out)) > longest {
		return "", refuse("the output's name is longer than %d bytes; choose a shorter one", longest)
	}
	return out, nil
}

// otherFormats are endings by which other programs would misread an output.
var otherFormats = strings.Fields(`.gz .gzip .bgz .tgz .zst .zstd .bz2 .xz .lzma .lz4 .br .snappy .zip .7z .tar
	.parquet .pq .arrow .feather .ipc .orc .avro .csv .tsv .xls .xlsx .ods .npy .npz .pkl .pickle .pt .safetensors .h5 .hdf5
	.db .sqlite .sqlite3 .duckdb .xml .yaml .yml`)

// holdsResults reports whether a job has begun under an output's name, which it may then keep.
func holdsResults(out string) bool {
	if _, err := os.Stat(out + partialSuffix); err == nil {
		return true
	}
	file, err := os.Open(out)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	start := make([]byte, len(recordStart))
	_, err = io.ReadFull(file, start)
	return err == nil && string(start) == recordStart
}

// resolve follows every link in path, whose last element need not exist.
func resolve(path string) (string, error) {
	for range 40 {
		folder, name := filepath.Split(path)
		folder, err := filepath.EvalSymlinks(folder + ".")
		if err != nil {
			return "", err
		}
		path = filepath.Join(folder, name)
		target, err := os.Readlink(path)
		if err != nil {
			return path, nil //nolint:nilerr // not a link
		}
		path = target
		if !filepath.IsAbs(target) {
			path = folder + "/" + target
		}
	}
	return "", unix.ELOOP
}

// within reports whether path, or the file that it links to, is owned or lies below it.
func within(path, owned string) bool {
	ownedInfo, err := os.Stat(owned)
	if err != nil {
		return false
	}
	if info, err := os.Stat(path); err == nil && os.SameFile(info, ownedInfo) {
		return true
	}
	target, _ := resolve(path)
	for _, file := range []string{path, target} {
		folder, _ := filepath.Split(file)
		var below fs.FileInfo
		for folder += "."; ; folder += "/.." {
			info, err := os.Stat(folder)
			if err != nil || os.SameFile(info, below) { // the root is its own parent
				break
			}
			if os.SameFile(info, ownedInfo) {
				return true
			}
			below = info
		}
	}
	return false
}

func kindOf(info fs.FileInfo) string {
	switch mode := info.Mode(); {
	case mode.IsDir():
		return "a folder"
	case mode&fs.ModeNamedPipe != 0:
		return "a pipe"
	case mode&fs.ModeSocket != 0:
		return "a socket"
	default:
		return "a device"
	}
}
