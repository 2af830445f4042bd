package store

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/internal/blob"
	"lockstep/runner"
	"lockstep/service/pipeline"
)

// finishBatch runs a batch of n lines to its end. Its output file is ID-out.
func (r *rig) finishBatch(id string, n int) {
	r.t.Helper()
	r.startBatch(id, n)
	r.must(errOf(r.Ingest(r.ctx, id, 0, lines(0, n))))
	w := r.join("w")
	r.report(w, nil, r.claim(w, n)...)
	r.must(r.FinishBatch(r.ctx, id, &File{ID: id + "-out"}, nil))
}

func (r *rig) count(table string) (rows int) {
	r.t.Helper()
	r.must(r.engine.query(r.ctx, "SELECT COUNT(*) FROM "+table, nil, into(&rows)))
	return rows
}

// deleteAndErase deletes a file, and waits for the erasure that this begins, however slow the machine is.
func (r *rig) deleteAndErase(id string, data blob.Store) {
	r.t.Helper()
	r.must(r.DeleteFile(r.ctx, id, data))
	for deadline := time.Now().Add(time.Minute); r.count("batches WHERE erasure = 1") > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatal("the lines were not erased")
		}
	}
}

func linesGoWithFiles(r *rig) {
	data, _ := r.data()
	r.finishBatch("a", chunk+1)
	r.finishBatch("b", 20)
	r.finishBatch("kept", 3)
	r.deleteAndErase("a-in", data)
	r.equal(r.count("tasks"), 23)

	// A slow server is still writing the output of b, which must not come out short.
	var err error
	read := 0
	for _, err = range r.peer.Results(r.ctx, "b") {
		if read++; read == 1 {
			r.deleteAndErase("b-out", data)
		}
	}
	r.refused(err, ErrConflict, "lines have been deleted")
	r.equal([]int{r.count("tasks"), r.count("subtasks"), len(r.results("kept"))}, []int{3, 3, 3})
	r.equal(r.batch("a").Succeeded, chunk+1)
}

func TestOnlyFilesOfBatchesWaitForAnErasure(t *testing.T) {
	r := newRig(t, inFolder(t))
	data, _ := r.data()
	r.finishBatch("a", 1)
	r.must(errOf(r.AddFile(r.ctx, File{ID: "other"})))
	waits := make(chan struct{})
	r.erased = waits // as if a call were waiting; only an erasure closes it
	r.must(r.DeleteFile(r.ctx, "other", data))
	select {
	case <-waits:
		t.Fatal("a file of no batch began an erasure")
	default:
	}
	r.must(r.DeleteFile(r.ctx, "a-in", data))
	<-waits
}

func TestTheSearchForOldCopiesLetsWritesPass(t *testing.T) {
	r := newRig(t, inFolder(t))
	r.must(errOf(r.Submit(r.ctx, large(3*wipeStep<<12))))
	e := r.engine.(*sqlite)
	r.must(e.wipeGaps(r.ctx))
	r.must(r.write(r.ctx, func(*tx) error { // which holds the writer
		searched := make(chan error, 1)
		go func() { searched <- e.wipeGaps(r.ctx) }()
		select {
		case err := <-searched:
			return err
		case <-time.After(time.Minute):
			return errors.New("the search waits for the writer")
		}
	}))
}

func listsPassWhatIsDeleted(r *rig) {
	data, _ := r.data()
	r.finishBatch("a", 1)
	r.startBatch("b", 1)
	r.must(r.DeleteFile(r.ctx, "a-out", data))
	r.pass(time.Second)
	r.must(errOf(r.Prune(r.ctx, r.options.Now(), data)))
	files, err := r.Files(r.ctx, "", Page{After: "a-out"})
	r.must(err)
	batches, err := r.Batches(r.ctx, Page{After: "a", Ascending: true})
	r.must(err)
	r.equal([]any{len(files), files[0].ID, len(batches), batches[0].ID}, []any{1, "a-in", 1, "b"})

	r.pass(tombstoneLife)
	r.must(errOf(r.Prune(r.ctx, r.options.Now(), data)))
	r.refused(errOf(r.Files(r.ctx, "", Page{After: "a-out"})), ErrNotFound, "a-out")
}

func fileKeys(r *rig) {
	r.must(errors.Join(errOf(r.AddFile(r.ctx, File{ID: "a", Key: "k"})), errOf(r.AddFile(r.ctx, File{ID: "b"})), errOf(r.AddFile(r.ctx, File{ID: "c"}))))
	r.refused(errOf(r.AddFile(r.ctx, File{ID: "d", Key: "k"})), ErrConflict, "file a")
	f, err := r.KeyedFile(r.ctx, "k")
	r.must(err)
	r.equal(f.ID, "a")
	r.refused(errOf(r.KeyedFile(r.ctx, "")), ErrNotFound, "key")
}

func TestDatabasesShareADataStore(t *testing.T) {
	one, other := newRig(t, inFolder(t)), newRig(t, inFolder(t))
	var names []string
	for _, r := range []*rig{one, other} {
		r.submitDiamond()
		names = append(names, r.claim(r.join("w"), 1)[0].Outputs["sketch"])
	}
	data, has := one.data(names[0], names[1], "tasks/1/notes of the folder's owner")
	one.must(one.Cancel(one.ctx, 1))
	one.must(errOf(one.Prune(one.ctx, one.options.Now().Add(time.Second), data)))
	one.equal([]bool{has(names[0]), has(names[1]), has("tasks/1/notes of the folder's owner")}, []bool{false, true, true})
}

// stateHolds counts the places where a text occurs in the files of a state folder.
func (r *rig) stateHolds(text string) (n int) {
	r.t.Helper()
	files, err := os.ReadDir(r.options.Dir)
	r.must(err)
	for _, file := range files {
		content, err := os.ReadFile(filepath.Join(r.options.Dir, file.Name()))
		r.must(err)
		n += bytes.Count(content, []byte(text))
	}
	return n
}

// Rows of many sizes, of two batches in turn, move between pages as their results come.
func TestErasedLinesLeaveTheDisk(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes thousands of rows to leave a copy of one")
	}
	const total, step = 1500, 50
	r, random := newRig(t, inFolder(t)), rand.New(rand.NewPCG(1, 2))
	text := func(word string) []byte {
		return fmt.Appendf(nil, `{"text":"%s"}`, strings.Repeat(word, 1+random.IntN(1<<random.IntN(11))))
	}
	r.startBatch("secret", total)
	r.startBatch("public", total)
	for from := 0; from < total; from += step {
		for _, id := range []string{"secret", "public"} {
			lines := make([]Line, step)
			for i := range lines {
				lines[i] = Line{CustomID: fmt.Sprint(id, " label ", from+i), Runner: pipeline.Handler("h"), Payload: text(id + " prompt ")}
			}
			r.must(errOf(r.Ingest(r.ctx, id, from, lines)))
		}
	}
	w := r.join("w")
	for leases := r.claim(w, 200); len(leases) > 0; leases = r.claim(w, 200) {
		var results []runner.Result
		for _, i := range random.Perm(len(leases)) {
			l := leases[i]
			results = append(results, runner.Result{ID: l.ID, Attempt: l.Attempt, Output: text(string(l.Payload[9:15]) + " answer ")})
		}
		r.must(errOf(r.Report(r.ctx, "w", results)))
	}
	r.must(r.FinishBatch(r.ctx, "secret", nil, nil))
	data, _ := r.data()
	r.deleteAndErase("secret-in", data)
	r.equal([]int{r.stateHolds("secret label"), r.stateHolds("secret prompt"), r.stateHolds("secret answer")}, []int{0, 0, 0})
	r.equal(r.stateHolds("public answer") >= total, true)
	r.restart()
	verdict, err := collect(r.ctx, r.engine, column[string], `PRAGMA integrity_check`)
	r.must(err)
	r.equal(verdict, []string{"ok"})
	r.equal(len(r.results("public")), total)
}
