package store

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"lockstep/internal/blob"
	"lockstep/runner"
)

func (r *rig) counts(id, want string) {
	r.t.Helper()
	b := r.batch(id)
	r.equal(fmt.Sprintf("%s settled=%v %d/%d +%d -%d x%d", b.Status, b.Settled, b.Ingested, b.Total, b.Succeeded, b.Failed, b.Cancelled), want)
}

func batchFromStartToEnd(r *rig) {
	all := lines(0, 100)
	r.startBatch("b", 100)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, all[:60])))
	w := r.join("w")
	leases := r.claim(w, 100)
	r.equal(string(leases[7].Payload), `{"n":7}`)
	r.report(w, mistake, leases[7])
	slices.Reverse(leases)
	r.report(w, nil, leases...)
	r.counts("b", "in_progress settled=false 60/100 +59 -1 x0")
	r.refused(r.FinishBatch(r.ctx, "b", nil, nil), ErrConflict, "in_progress")

	r.submit(noop, 1, -1) // takes an id between the lines
	r.must(r.peer.StartBatch(r.ctx, "b", 100))
	for _, step := range [][3]int{{0, 30, 60}, {50, 100, 100}, {60, 100, 100}} {
		ingested, err := r.peer.Ingest(r.ctx, "b", step[0], all[step[0]:step[1]])
		r.must(err)
		r.equal(ingested, step[2])
	}
	heard := r.overhear(r.Store)
	r.report(w, nil, r.claim(w, 40)...)
	heard(func(c Changes) bool { return slices.Contains(c.Batches, "b") && len(c.Ended) == 40 })
	r.counts("b", "finalizing settled=true 100/100 +99 -1 x0")
	results := r.results("b")
	r.equal(len(results), 100)
	for i, line := range results {
		want := LineResult{Task: line.Task, CustomID: all[i].CustomID, Status: Succeeded, Output: fmt.Appendf(nil, `"%d.0#1"`, line.Task)}
		if i == 7 {
			want.Status, want.Output, want.Failure = Failed, nil, mistake
		}
		r.equal(line, want)
	}

	r.must(r.FinishBatch(r.ctx, "b", &File{ID: "out", Size: 5}, nil))
	r.refused(r.peer.FinishBatch(r.ctx, "b", &File{ID: "late"}, nil), ErrConflict, "completed")
	r.refused(errOf(r.File(r.ctx, "late")), ErrNotFound, "no file")
	r.must(errOf(r.File(r.ctx, r.batch("b").OutputFile)))
	r.refused(r.CancelBatch(r.ctx, "b"), ErrConflict, "completed")
}

func batchPin(r *rig) {
	w, old, updated := r.join("w"), Offer{Runner: "handler:h", Fingerprint: "old"}, Offer{Runner: "handler:h", Fingerprint: "new"}
	r.startBatch("b", 3)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 1))))
	r.submit(noop, 2, 0)
	r.report(w, nil, r.claim(w, 2, old)...)
	r.restart()
	r.must(errOf(r.Ingest(r.ctx, "b", 1, lines(1, 3))))
	r.equal(names(r.claim(w, 9, updated)), "3.0#1")
	r.equal(names(r.claim(w, 9, old)), "4.0#1 5.0#1")

	// A pin to the files alone becomes one to all the settings.
	r.startBatch("c", 3)
	r.must(errOf(r.Ingest(r.ctx, "c", 0, lines(0, 3))))
	r.equal(names(r.claim(w, 1, old)), "6.0#1")
	r.equal(names(r.claim(w, 1, Offer{Runner: "handler:h", Fingerprint: "seed 1", Coarse: "old"})), "7.0#1")
	r.equal(names(r.claim(w, 1, Offer{Runner: "handler:h", Fingerprint: "seed 2", Coarse: "old"})), "")
}

func batchCancel(r *rig) {
	heard := r.overhear(r.peer)
	r.startBatch("b", 10)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 5))))
	r.submit(noop, 1, 1)
	w := r.join("w")
	leases := r.claim(w, 3)
	r.report(w, nil, leases[1])
	r.must(r.CancelBatch(r.ctx, "b"))
	r.must(r.CancelBatch(r.ctx, "b"))
	heard(func(c Changes) bool { return fmt.Sprint(c.Revoked, c.Batches) == "[{w {2.0 1}}] [b]" })
	r.equal(r.report(w, nil, leases[0], leases[2]), []Verdict{Stored, Stale})
	r.refused(errOf(r.Ingest(r.ctx, "b", 5, lines(5, 10))), ErrConflict, "cancelling")
	r.equal(names(r.claim(w, 9)), "")
	r.counts("b", "cancelling settled=true 5/10 +1 -0 x4")
	var statuses []Status
	for _, line := range r.results("b") {
		statuses = append(statuses, line.Status)
	}
	r.equal(statuses, []Status{Succeeded, Cancelled, Cancelled, Cancelled, Cancelled})
	r.must(r.FinishBatch(r.ctx, "b", nil, &File{ID: "errors"}))
	r.counts("b", "cancelled settled=false 5/10 +1 -0 x4")
}

func batchRefusals(r *rig) {
	r.options.MaxBatches = 2
	r.restart()
	r.startBatch("a", 2)
	created, err := r.CreateBatch(r.ctx, Batch{ID: "b", InputFile: "a-in", Info: json.RawMessage(`{"k":1}`), Priority: 3})
	r.must(err)
	r.equal(r.batch("b"), created)
	r.refused(errOf(r.CreateBatch(r.ctx, Batch{ID: "c", InputFile: "a-in"})), ErrFull, "2 batches")
	r.refused(errOf(r.CreateBatch(r.ctx, Batch{ID: "a", InputFile: "a-in"})), ErrConflict, "id")
	r.refused(errOf(r.CreateBatch(r.ctx, Batch{ID: "c", InputFile: "none"})), ErrNotFound, "no file")
	r.refused(errOf(r.Ingest(r.ctx, "a", 1, lines(1, 2))), ErrInvalid, "cannot come next")
	r.refused(errOf(r.Ingest(r.ctx, "a", 0, lines(0, 3))), ErrInvalid, "cannot come next")
	r.refused(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 1))), ErrConflict, "validating")
	r.must(r.FailBatch(r.ctx, "b", json.RawMessage(`["line 3"]`)))
	r.refused(r.StartBatch(r.ctx, "b", 1), ErrConflict, "failed")
	r.startBatch("empty", 0)
	open, err := r.OpenBatches(r.ctx)
	r.must(err)
	r.equal(open, []Batch{r.batch("a"), r.batch("empty")})
	r.counts("empty", "finalizing settled=true 0/0 +0 -0 x0")
	r.equal(len(r.results("empty")), 0)
	page, err := r.Batches(r.ctx, Page{After: "empty", Limit: 1})
	r.must(err)
	r.equal([]string{page[0].ID, string(page[0].Errors)}, []string{"b", `["line 3"]`})
}

func largeResults(r *rig) {
	r.startBatch("b", 3)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 3))))
	for _, l := range r.claim(r.join("w"), 3) {
		r.must(errOf(r.Report(r.ctx, "w", []runner.Result{{ID: l.ID, Attempt: 1, Output: make([]byte, maxPageBytes/2)}})))
	}
	var got []string
	for _, line := range r.results("b") {
		got = append(got, fmt.Sprint(line.CustomID, len(line.Output) == maxPageBytes/2))
	}
	r.equal(got, []string{"line-0true", "line-1true", "line-2true"})
}

const (
	ingestVariable = "LOCKSTEP_TEST_INGEST"
	ingestTotal    = 3000
)

// TestMain lets the test binary be a server that ingests, acknowledges on stdout, and is killed.
func TestMain(m *testing.M) {
	dir, address, ok := strings.Cut(os.Getenv(ingestVariable), "\n")
	if !ok {
		os.Exit(m.Run())
	}
	s, err := Open(context.Background(), Options{Dir: dir, URL: address})
	for at := 0; err == nil && at < ingestTotal; fmt.Println(at) {
		at, err = s.Ingest(context.Background(), "b", at, lines(at, min(at+70, ingestTotal)))
	}
	if err != nil {
		panic(err)
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func ingestionSurvivesKill(r *rig) {
	r.startBatch("b", ingestTotal)
	for _, killAt := range []int{100, 900, 2000, ingestTotal} {
		r.must(r.Close())
		server := exec.CommandContext(r.ctx, os.Args[0])
		server.Env, server.Stderr = append(os.Environ(), ingestVariable+"="+r.options.Dir+"\n"+r.options.URL), os.Stderr
		out, err := server.StdoutPipe()
		r.must(errors.Join(err, errOf(server.StdinPipe()), server.Start()))
		acknowledged := 0
		for in := bufio.NewReader(out); acknowledged < killAt; {
			r.must(errOf(fmt.Fscanln(in, &acknowledged)))
		}
		r.must(server.Process.Kill())
		_ = server.Wait()
		r.restart()
		r.equal(r.batch("b").Ingested >= acknowledged, true)
	}
	leases, results := r.claim(r.join("w"), 2*ingestTotal), r.results("b")
	r.equal([]int{len(leases), len(results)}, []int{ingestTotal, ingestTotal})
	for i, line := range lines(0, ingestTotal) {
		if results[i].CustomID != line.CustomID || string(leases[i].Payload) != string(line.Payload) {
			r.t.Fatalf("line %d is %s with %s", i, results[i].CustomID, leases[i].Payload)
		}
	}
}

// data is a data store that holds the given names.
func (r *rig) data(names ...string) (data blob.Store, has func(string) bool) {
	data, err := blob.Open(r.ctx, r.t.TempDir())
	r.must(err)
	for _, name := range names {
		r.must(errOf(data.Put(r.ctx, name, strings.NewReader("x"), 1)))
	}
	return data, func(name string) bool {
		file, _, err := data.Get(r.ctx, name)
		if errors.Is(err, fs.ErrNotExist) {
			return false
		}
		r.must(err)
		return file.Close() == nil
	}
}

func fileRecords(r *rig) {
	data, has := r.data("files/cat")
	r.submitDiamond()
	r.startBatch("a", 1)
	r.startBatch("b", 1)
	r.refused(errOf(r.AddFile(r.ctx, File{ID: "cat"})), ErrConflict, "id")
	list := func(purpose string, p Page) (ids []string) {
		files, err := r.Files(r.ctx, purpose, p)
		r.must(err)
		for _, f := range files {
			ids = append(ids, f.ID)
		}
		return ids
	}
	r.equal(list("", Page{}), []string{"b-in", "a-in", "cat"})
	r.equal(list("batch", Page{After: "b-in"}), []string{"a-in"})
	r.equal(list("", Page{After: "cat", Limit: 1, Ascending: true}), []string{"a-in"})
	r.refused(errOf(r.Files(r.ctx, "", Page{After: "none"})), ErrNotFound, "none")

	r.refused(r.DeleteFile(r.ctx, "a-in", data), ErrConflict, "input of a")
	r.refused(r.DeleteFile(r.ctx, "cat", data), ErrConflict, "input of task 1")
	r.must(r.Cancel(r.ctx, 1))
	r.must(r.DeleteFile(r.ctx, "cat", data))
	r.equal(has("files/cat"), false)
	r.refused(r.DeleteFile(r.ctx, "cat", data), ErrNotFound, "no file")
	r.refused(r.Resume(r.ctx, 1), ErrNotFound, `no file "cat"`)
}

type brokenData struct{ blob.Store }

func (brokenData) Tidy()                                {}
func (brokenData) Delete(context.Context, string) error { return fs.ErrPermission }

func prune(r *rig) {
	r.submitDiamond()
	r.must(errOf(r.Submit(r.ctx, Submission{Pipeline: r.parse(diamond), Params: []byte(`{}`), Inputs: map[string]string{"image": "cat"}})))
	first, second := r.dataOf(1)+"/0-1/sketch", r.dataOf(2)+"/0-1/sketch"
	data, has := r.data("files/cat", "files/b-in", first, second)
	r.must(r.Cancel(r.ctx, 1))
	r.submit(noop, chunk+5, 1)
	w := r.join("w")
	r.report(w, nil, r.claim(w, chunk+5)...)
	r.startBatch("b", chunk+1)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, chunk+1))))
	r.must(errors.Join(r.CancelBatch(r.ctx, "b"), r.FinishBatch(r.ctx, "b", nil, nil)))
	r.pass(time.Hour)
	cutoff := r.options.Now()
	r.must(r.Cancel(r.ctx, 2))

	deleted, err := r.Prune(r.ctx, cutoff, brokenData{})
	r.refused(err, fs.ErrPermission, "")
	r.equal(deleted, 1+chunk+5+chunk+1)
	r.must(errOf(r.Prune(r.ctx, cutoff, data)))
	r.equal([]bool{has(first), has(second), has("files/cat")}, []bool{false, true, true})
	r.refused(errOf(r.Task(r.ctx, 1)), ErrNotFound, "pruned")
	r.refused(errOf(r.Batch(r.ctx, "b")), ErrNotFound, "no batch")

	r.must(errOf(r.Prune(r.ctx, cutoff.Add(time.Second), data)))
	r.equal([]bool{has(second), has("files/cat"), has("files/b-in")}, []bool{false, false, true})
	for _, table := range []string{"tasks", "subtasks", "task_files", "garbage"} {
		var rows int
		r.must(r.engine.query(r.ctx, "SELECT COUNT(*) FROM "+table, nil, into(&rows)))
		r.equal(rows, 0)
	}
	r.equal(r.submit(noop, 1, 0), int64(2+chunk+5+chunk+1+1)) // ids are never used again
}

func pruneLeftovers(r *rig) {
	data, has := r.data("files/cut", "files/whole", "files/young", "files/again")
	r.must(errOf(r.AddFile(r.ctx, File{ID: "again"})))
	r.must(r.DeleteFile(r.ctx, "again", brokenData{}))
	for _, id := range []string{"cut", "whole", "again"} {
		r.must(r.ExpectFile(r.ctx, id))
	}
	r.must(errors.Join(errOf(r.AddFile(r.ctx, File{ID: "whole"})), errOf(r.AddFile(r.ctx, File{ID: "again"}))))
	r.must(r.ExpectFile(r.ctx, "whole")) // by a twin request, which then failed
	left, queued, read, plain := r.submit(noop, 1, MaxPriority), r.submit(noop, 1, MaxPriority), r.submit(noop, 1, MaxPriority), r.submit(noop, 1, 0)
	r.must(errors.Join(r.Cancel(r.ctx, left), r.Cancel(r.ctx, plain)))
	r.pass(uploadLife + time.Second)
	r.must(errors.Join(r.ExpectFile(r.ctx, "young"), r.Cancel(r.ctx, read)))

	r.must(errOf(r.Prune(r.ctx, r.options.Now().Add(-100*uploadLife), data)))
	r.equal([]bool{has("files/cut"), has("files/whole"), has("files/young"), has("files/again")}, []bool{false, true, true, true})
	r.refused(errOf(r.Task(r.ctx, left)), ErrNotFound, "pruned")
	r.equal([]Status{r.task(queued).Status, r.task(read).Status, r.task(plain).Status}, []Status{Queued, Cancelled, Cancelled})
}

func forget(r *rig) {
	first, w := r.submit(noop, 3, MaxPriority), r.join("w")
	leases := r.claim(w, 2)
	r.report(w, nil, leases[0])
	for id := first; id < first+3; id++ {
		r.must(r.Forget(r.ctx, id))
		r.refused(errOf(r.Task(r.ctx, id)), ErrNotFound, "no task")
	}
	r.equal(r.report(w, nil, leases[1]), []Verdict{Stale})
	queues, err := r.Queues(r.ctx)
	r.must(err)
	r.equal(len(queues), 0)
}
