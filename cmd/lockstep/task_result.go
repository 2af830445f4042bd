package main

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/job"
	"lockstep/service/httpapi"
	"lockstep/service/store"
)

func taskResultCommand(out *console) *cobra.Command {
	var ids []int64
	cmd := &cobra.Command{
		Use:   "result ID...",
		Short: "Print the outputs of tasks, and save their files",
		Long: `Print the output of each task's last stage on a line of its own, or null if it has none.
With --json, each line is an object with the task's id, status, output, files and error.`,
		Example: "  lockstep task result --wait -o videos 17 18",
		Args:    taskIDs(&ids),
	}
	wait := cmd.Flags().Bool("wait", false, "wait until they have ended")
	stage := cmd.Flags().String("stage", "", "`name` of the stage (default: the last)")
	folder := cmd.Flags().StringP("output-dir", "o", "", "save the stage's files in this `folder`, as ID-NAME")
	return calling(cmd, out, func(c *caller, _ []string) error {
		var outcome error
		err := c.Tasks(early.Stopping, ids, *wait, func(t httpapi.Task) error {
			at := len(t.Stages) - 1
			if *stage != "" {
				if at = slices.IndexFunc(t.Stages, func(s httpapi.Stage) bool { return s.Name == *stage }); at < 0 {
					return fmt.Errorf("task %d has no stage %q; `lockstep task get %[1]d` lists its stages", t.ID, *stage)
				}
			}
			s := t.Stages[at]
			if s.Status != store.Succeeded || *stage == "" && t.Status != store.Succeeded {
				outcome = exit(job.ExitSomeFailed)
				c.tellWhyNot(t)
			}
			for _, name := range s.Files {
				if *folder == "" {
					out.log.Info("the task has made a file; -o saves it", "task", t.ID, "name", name)
				} else if err := c.save(*folder, t.ID, name); err != nil {
					return fmt.Errorf("save the file %s of task %d: %w", name, t.ID, err)
				}
			}
			if c.json {
				return c.printJSON(map[string]any{"id": t.ID, "key": t.Key, "status": t.Status, "output": s.Output, "files": s.Files, "error": t.Error})
			}
			return c.printJSON(s.Output)
		})
		return cmp.Or(err, outcome)
	})
}

func (c *caller) tellWhyNot(t httpapi.Task) {
	switch {
	case t.Error != nil:
		c.out.log.Error("the task has failed", "task", t.ID, "code", printable(t.Error.Code), "error", t.Error.Message)
	case t.Status.Ended():
		c.out.log.Error("the task was cancelled", "task", t.ID)
	default:
		c.out.log.Error("the task has not ended; --wait waits for it", "task", t.ID, "status", t.Status)
	}
}

func (c *caller) save(folder string, id int64, name string) error {
	data, err := c.Download(early.Stopping, id, name)
	if err != nil {
		return err
	}
	defer data.Close()
	return saveFile(folder, fmt.Sprintf("%d-%s", id, name), data)
}

// saveFile writes a file whole or not at all, never outside the folder, and never in place of a different one.
func saveFile(folder, saved string, data io.Reader) error {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	draft := ".lockstep-" + rand.Text()
	file, err := root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	defer root.Remove(draft) //nolint:errcheck // it has usually been renamed
	digest := sha256.New()
	_, err = io.Copy(file, io.TeeReader(data, digest))
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	switch _, err := root.Lstat(saved); {
	case errors.Is(err, fs.ErrNotExist):
		return root.Rename(draft, saved)
	case err != nil:
		return err
	case !hasDigest(root, saved, digest.Sum(nil)):
		return fmt.Errorf("%s exists and has other contents; move it, or give another --output-dir", filepath.Join(folder, saved))
	}
	return nil
}

// hasDigest reports whether name is a regular file with that SHA-256.
func hasDigest(root *os.Root, name string, want []byte) bool {
	if info, err := root.Stat(name); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := root.Open(name)
	if err != nil {
		return false
	}
	defer file.Close()
	digest := sha256.New()
	_, err = io.Copy(digest, file)
	return err == nil && bytes.Equal(digest.Sum(nil), want)
}
