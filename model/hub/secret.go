package hub

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// writeSecret atomically replaces the file that path leads to with one that only its owner can read.
func writeSecret(path string, text []byte) error {
	d, err := draftSecret(path, text)
	if err != nil {
		return err
	}
	defer d.discard()
	return os.Rename(d.temp, d.target)
}

// secretDraft is a file that is ready to replace target.
type secretDraft struct{ temp, target string }

func (d secretDraft) discard() { _ = os.Remove(d.temp) }

func draftSecret(path string, text []byte) (secretDraft, error) {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return secretDraft{}, err
	}
	temp, err := os.CreateTemp(filepath.Dir(target), ".lockstep-*")
	if err != nil {
		return secretDraft{}, err
	}
	d := secretDraft{temp.Name(), target}
	_, err = temp.Write(text)
	if err := errors.Join(err, temp.Sync(), temp.Close(), copyOwner(target, d.temp)); err != nil {
		d.discard()
		return secretDraft{}, err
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
