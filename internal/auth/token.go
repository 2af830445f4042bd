// Package auth owns the shared secret, and the proof by which two processes
// show each other that they hold it and belong to the same job.
//
// The token is never sent. Both ends derive a key pair from it and the job's
// name, and TLS 1.3 proves to each that the other holds the private half. A
// peer that does not is refused during the handshake, with ErrToken or ErrJob.
package auth

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"lockstep/internal/draft"
)

// TokenVar is the environment variable that holds the token.
const TokenVar = "LOCKSTEP_TOKEN"

// Token returns the shared secret: LOCKSTEP_TOKEN, else the content of a file
// in the user's config folder. Of several processes that find no file, on one
// host or over a shared home folder, one makes it and all read the same.
func Token() ([]byte, error) {
	if token := bytes.TrimSpace([]byte(os.Getenv(TokenVar))); len(token) > 0 {
		return token, nil
	}
	dir, err := os.UserConfigDir()
	if err != nil {
		return nil, fmt.Errorf("find the token file: %w; set %s", err, TokenVar)
	}
	path := filepath.Join(dir, "lockstep", "token")
	token, err := readToken(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = makeToken(path); err == nil {
			token, err = readToken(path)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("token file: %w; mend it, or set %s", err, TokenVar)
	}
	return token, nil
}

func readToken(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return nil, fmt.Errorf("%s is open to other users (mode %04o, want 0600)", path, info.Mode().Perm())
	}
	token, err := io.ReadAll(f)
	if token = bytes.TrimSpace(token); err == nil && len(token) == 0 {
		err = fmt.Errorf("%s is empty", path)
	}
	return token, err
}

// makeToken never replaces a token that another process has made meanwhile.
func makeToken(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	token, err := draft.Write(path, 0o600, draft.Bytes([]byte(rand.Text()+"\n")))
	if err != nil {
		return err
	}
	if err := token.Create(); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
