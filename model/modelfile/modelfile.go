// Package modelfile reads the small files of a model's folder, which may be damaged or hostile.
// It refuses what would hang a reader or exhaust its memory. Only a file that is not there at
// all fails with fs.ErrNotExist: a broken link is damage, and must not pass for an absent file.
package modelfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dustin/go-humanize"
)

// limit is the most bytes of a file that is read whole. Each is several times the largest published.
func limit(path string) int64 {
	switch filepath.Base(path) {
	case "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json":
		return 128 << 20
	}
	return 16 << 20
}

// CheckSize refuses a size that is too large for the file. Weights, which are never read whole, may have any.
func CheckSize(path string, size int64) error {
	if most := limit(path); size > most && filepath.Ext(path) != ".safetensors" {
		return fmt.Errorf("%s has %s, and Lockstep reads at most %s of such a file; check that it is what its name says",
			path, humanize.IBytes(uint64(size)), humanize.IBytes(uint64(most)))
	}
	return nil
}

// Check says whether path leads to a regular file of a size that may be read.
func Check(path string) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if target, err := os.Readlink(path); err == nil {
			return fmt.Errorf("%s links to %q, which does not exist; download or copy the whole model again, following symbolic links", path, target)
		}
	}
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; download or copy the model again", path)
	}
	return CheckSize(path, info.Size())
}

// Read returns the content of a file that passes Check.
func Read(path string) ([]byte, error) {
	if err := Check(path); err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}
