package hub

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"lockstep/internal/draft"
)

// writeSecret atomically replaces the file that path leads to with one that only its owner can read.
func writeSecret(path string, text []byte) error {
	d, err := draftSecret(path, text)
	if err != nil {
		return err
	}
	return d.Replace()
}

func draftSecret(path string, text []byte) (draft.File, error) {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return draft.File{}, err
	}
	d, err := draft.Write(target, 0o600, draft.Bytes(text))
	if err != nil {
		return draft.File{}, err
	}
	if err := copyOwner(target, d.Path); err != nil {
		d.Discard()
		return draft.File{}, err
	}
	return d, nil
}

// copyOwner gives a file the owner of another. Without it, a container that runs as
// root and mounts a user's HF_HOME would lock that user out of their login.
func copyOwner(from, to string) error {
	var want, got unix.Stat_t
	if err := errors.Join(unix.Stat(from, &want), unix.Lstat(to, &got)); err != nil || got.Uid == want.Uid {
		return err
	}
	return os.Lchown(to, int(want.Uid), int(want.Gid))
}
