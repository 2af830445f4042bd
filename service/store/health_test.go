package store

import (
	"bytes"
	"database/sql"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/internal/blob"
)

func large(bytes int) Submission {
	return Submission{Pipeline: noop, Params: []byte(`{"text":"` + strings.Repeat("x", bytes) + `"}`)}
}

func (r *rig) fails(err error, words string) {
	r.t.Helper()
	if err == nil || errors.As(err, new(refusal)) || !strings.Contains(err.Error(), words) {
		r.t.Fatalf("got %v, want a failure with %q", err, words)
	}
}

func pingFollowsWrites(r *rig) {
	r.must(r.Ping(r.ctx))
	run := func(sql string) error {
		return r.write(r.ctx, func(t *tx) error { return t.define(t.ctx, sql) })
	}
	r.must(run(`ALTER TABLE probes RENAME TO away`))
	r.must(r.Ping(r.ctx)) // which writes nothing while all is well
	r.fails(run(`nonsense`), "nonsense")
	r.fails(r.Ping(r.ctx), "probes")
	r.must(run(`ALTER TABLE away RENAME TO probes`))
	r.must(r.Ping(r.ctx))
}

func TestRemovedStateAcknowledgesNothing(t *testing.T) {
	for name, harm := range map[string]func(dir string) error{
		"removed":     os.RemoveAll,
		"log removed": func(dir string) error { return os.Remove(dir + "/queue.db-wal") },
		"replaced": func(dir string) error {
			return errors.Join(os.Rename(dir, dir+".old"), os.CopyFS(dir, os.DirFS(dir+".old")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Options{Dir: filepath.Join(t.TempDir(), "state")})
			r.submit(noop, 1, 0)
			r.must(harm(r.options.Dir))
			for _, err := range []error{errOf(r.Submit(r.ctx, large(1))), errOf(r.Task(r.ctx, 1)), r.Ping(r.ctx)} {
				r.fails(err, "removed or replaced")
			}
		})
	}
}

func TestAnotherProgramsDatabaseIsLeftAlone(t *testing.T) {
	r := &rig{t: t, ctx: t.Context(), options: inFolder(t)}
	path := filepath.Join(r.options.Dir, "queue.db")
	db, err := sql.Open("sqlite", path)
	r.must(err)
	r.must(errors.Join(errOf(db.Exec(`CREATE TABLE jobs (id INTEGER)`)), db.Close()))
	before, err := os.ReadFile(path)
	r.must(err)
	_ = r.openFails(r.options, "another program's database")
	after, err := os.ReadFile(path)
	r.must(err)
	r.equal(bytes.Equal(before, after), true)
}

func (r *rig) stateBytes() (total int64) {
	r.t.Helper()
	for _, name := range []string{"queue.db", "queue.db-wal"} {
		info, err := os.Stat(filepath.Join(r.options.Dir, name))
		r.must(err)
		total += info.Size()
	}
	return total
}

func TestSpaceIsGivenBack(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for the next tidying")
	}
	r := newRig(t, inFolder(t))
	ids, err := r.Submit(r.ctx, large(16<<20), large(1))
	r.must(err)
	r.equal(r.stateBytes() > 16<<20, true)
	r.must(r.Forget(r.ctx, ids[0]))
	for deadline := time.Now().Add(time.Minute); r.stateBytes() > 1<<20; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the state still takes %d bytes", r.stateBytes())
		}
	}
	r.is(ids[1], "queued: queued")
}

// onSmallDisk runs the test again in a mount namespace of its own. There it returns an empty disk of 8 MiB, and here "".
func onSmallDisk(t *testing.T) string {
	const variable = "LOCKSTEP_TEST_SMALL_DISK"
	if dir := os.Getenv(variable); dir != "" {
		if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=8m"); err != nil {
			t.Fatal(err)
		}
		return dir
	}
	if out, err := exec.Command("unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "tmpfs", t.TempDir()).CombinedOutput(); err != nil {
		t.Skipf("cannot mount a private disk: %v: %s", err, out)
	}
	cmd := exec.Command("unshare", "--map-root-user", "--mount", os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), variable+"="+t.TempDir())
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return ""
}

func TestFullDisk(t *testing.T) {
	dir := onSmallDisk(t)
	if dir == "" {
		return
	}
	r := newRig(t, Options{Dir: dir})
	data, err := blob.Open(r.ctx, dir+"/data")
	r.must(err)
	r.finishBatch("b", 100)
	r.must(errOf(r.AddFile(r.ctx, File{ID: "tiny"})))
	r.must(errOf(data.Put(r.ctx, "files/b-in", bytes.NewReader(make([]byte, 4<<20)), -1)))
	r.must(r.Ping(r.ctx))

	var acknowledged []int64
	fill := func(name string) {
		t.Helper()
		r.refused(os.WriteFile(filepath.Join(dir, name), make([]byte, 8<<20), 0o600), syscall.ENOSPC, "")
		for { // until the log has no room either
			ids, err := r.Submit(r.ctx, large(1))
			if err != nil {
				break
			}
			acknowledged = append(acknowledged, ids...)
		}
		r.fails(r.Ping(r.ctx), "is full")
		r.fails(data.Ping(), "is full")
	}
	fill("one")
	r.must(r.DeleteFile(r.ctx, "tiny", data)) // which frees nothing
	fill("two")
	r.restart()
	fill("three")
	r.deleteAndErase("b-in", data)
	r.must(r.Ping(r.ctx))
	r.submit(noop, 1, 0)
	r.must(errOf(r.Get(r.ctx, acknowledged...)))
	r.equal(r.count("tasks"), len(acknowledged)+1)
}

func TestTheLogGivesWayOnASmallDisk(t *testing.T) {
	dir := onSmallDisk(t)
	if dir == "" {
		return
	}
	r := newRig(t, Options{Dir: dir})
	for range 100 {
		r.submit(noop, 1, 0)
	}
	r.must(r.engine.tidy(r.ctx, false))
	r.equal(r.stateBytes() < 2<<20, true) // each commit has logged about ten pages
}

// The log holds more than the disk has room for. Half a move into the database would use up all that a deletion frees.
func TestALogThatCannotBeEmptiedTakesNoMoreRoom(t *testing.T) {
	dir := onSmallDisk(t)
	if dir == "" {
		return
	}
	r := newRig(t, Options{Dir: dir})
	data, err := blob.Open(r.ctx, dir+"/data")
	r.must(err)
	r.must(errOf(r.AddFile(r.ctx, File{ID: "f"})))
	r.must(errOf(data.Put(r.ctx, "files/f", bytes.NewReader(make([]byte, 5<<19)), -1)))
	r.must(errOf(r.Submit(r.ctx, large(7<<19))))
	r.refused(os.WriteFile(dir+"/filler", make([]byte, 8<<20), 0o600), syscall.ENOSPC, "")

	r.must(r.DeleteFile(r.ctx, "f", data))
	r.fails(r.engine.tidy(r.ctx, false), "no room")
	r.must(r.Ping(r.ctx))
	r.submit(noop, 1, 0)
}
