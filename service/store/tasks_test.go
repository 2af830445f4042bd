package store

import (
	"context"
	"fmt"
	"time"

	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/source/feed"
)

func submitChecksAndKeys(r *rig) {
	a := Submission{Pipeline: noop, Params: []byte(`{"n":1}`), Key: "a"}
	b := Submission{Pipeline: noop, Params: []byte(`{"n":2}`), Key: "b"}
	ids, err := r.Submit(r.ctx, a, b, a)
	r.must(err)
	r.equal(ids, []int64{1, 2, 1})
	r.restart()
	ids, err = r.peer.Submit(r.ctx, b, Submission{Pipeline: noop, Params: b.Params})
	r.must(err)
	r.equal(ids, []int64{2, 3})

	good, files := Submission{Pipeline: noop, Params: b.Params}, r.parse("{inputs: [x], stages: [{name: a, handler: h, inputs: [x]}]}")
	for _, c := range []struct {
		Submission
		kind  error
		words string
	}{
		{Submission{Pipeline: noop, Params: b.Params, Key: "a"}, ErrConflict, `"a" belongs to a different task`},
		{Submission{Pipeline: noop, Params: a.Params, Key: "a", Priority: 1}, ErrConflict, `"a" belongs to a different task`},
		{Submission{Pipeline: noop, Params: []byte(`[]`)}, ErrInvalid, "task 2 of 2: the params must be a JSON object"},
		{Submission{Pipeline: noop}, ErrInvalid, "JSON object"},
		{Submission{Pipeline: noop, Params: b.Params, Priority: 1001}, ErrInvalid, "priority"},
		{Submission{Pipeline: files, Params: b.Params}, ErrInvalid, "needs the input file x"},
		{Submission{Pipeline: files, Params: b.Params, Inputs: map[string]string{"x": "../../etc"}}, ErrNotFound, "no file"},
	} {
		r.refused(errOf(r.Submit(r.ctx, good, c.Submission)), c.kind, c.words)
	}
	r.equal(names(r.claim(r.join("w"), 10)), "1.0#1 2.0#1 3.0#1")
	r.equal(r.submit(noop, 1, 0), int64(4))
}

func depthLimit(r *rig) {
	r.options.MaxQueued = 3
	r.restart()
	r.startBatch("b", 5)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 5))))
	keyed := Submission{Pipeline: noop, Params: []byte(`{}`), Key: "k", Priority: 1}
	r.must(errOf(r.Submit(r.ctx, keyed)))
	id := r.submit(r.parse("stages: [{name: a, handler: h}, {name: b, handler: g, inputs: [a], batch_size: 4}]"), 1, 0)
	w := r.join("w")
	leases := r.claim(w, 1)
	queues, err := r.peer.Queues(r.ctx)
	r.must(err)
	r.equal(queues, []Queue{
		{Runner: "handler:h", Stage: "run", Batch: "b", Queued: 5},
		{Runner: "handler:h", Stage: "run", Priority: 1, Running: 1},
		{Runner: "handler:h", Pipeline: "p", Stage: "a", Queued: 1},
		{Runner: "handler:g", Pipeline: "p", Stage: "b", BatchSize: 4, Waiting: 1},
	})
	more := Submission{Pipeline: noop, Params: []byte(`{}`)}
	r.refused(errOf(r.peer.Submit(r.ctx, more)), ErrFull, "limit of 3")
	r.must(errOf(r.Submit(r.ctx, keyed))) // a repeat adds nothing
	r.report(w, nil, leases...)
	r.must(r.Cancel(r.ctx, id))
	r.must(errOf(r.Submit(r.ctx, more, more)))
	r.refused(r.Resume(r.ctx, id), ErrFull, "limit of 3")
}

func listing(r *rig) {
	r.submit(noop, 6, 0)
	r.startBatch("b", 1)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 1))))
	w := r.join("w")
	leases := r.claim(w, 3)
	r.report(w, nil, leases[0])
	r.report(w, mistake, leases[1])
	r.must(r.Cancel(r.ctx, 4))
	for want, f := range map[string]Filter{
		"[6 5 4 3 2 1]": {}, "[4 3]": {Before: 5, Limit: 2}, "[6 5]": {Status: Queued}, "[5]": {Status: Queued, Before: 6, Limit: 1},
		"[3]": {Status: Running}, "[1]": {Status: Succeeded}, "[2]": {Status: Failed}, "[4]": {Status: Cancelled},
	} {
		tasks, err := r.Tasks(r.ctx, f)
		r.must(err)
		var ids []int64
		for _, task := range tasks {
			ids = append(ids, task.ID)
			r.equal(len(task.Params)+len(task.Stages[0].Output), 0)
		}
		r.equal(fmt.Sprint(ids), want)
	}
	r.refused(errOf(r.Tasks(r.ctx, Filter{Status: "' OR 1=1"})), ErrInvalid, "use queued")
	r.refused(errOf(r.Task(r.ctx, 7)), ErrNotFound, "no task 7")
	r.refused(r.Cancel(r.ctx, 7), ErrNotFound, "no task 7")
}

func textStaysText(r *rig) {
	const odd = "'; DROP TABLE tasks; -- $1 ? \x00 \xff 🙂"
	ids, err := r.Submit(r.ctx, Submission{Pipeline: noop, Params: []byte(`{}`), Key: odd})
	r.must(err)
	r.equal(r.task(ids[0]).Key, odd)
	r.must(errOf(r.AddFile(r.ctx, File{ID: "f", Name: odd})))
	f, err := r.File(r.ctx, "f")
	r.must(err)
	r.equal(f.Name, odd)
	r.refused(errOf(r.File(r.ctx, odd)), ErrNotFound, "no file")
	r.refused(r.CancelBatch(r.ctx, odd), ErrNotFound, "no batch")
	r.refused(errOf(r.Order(r.ctx, odd, feed.Orders{Stop: true})), ErrNotFound, "no worker")
	r.startBatch("b", 1)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, []Line{{CustomID: odd, Runner: pipeline.Handler("h")}})))
	r.equal(r.results("b")[0].CustomID, odd)
}

func waitAndPartials(r *rig) {
	var heard []string
	name, stop := r.Listen(func(p Partial) { heard = append(heard, string(p.Data)) })
	defer stop()
	r.submit(noop, 1, 0)
	r.must(errOf(r.Submit(r.ctx, Submission{Pipeline: noop, Params: []byte(`{}`), Listener: name})))

	short, cancel := context.WithTimeout(r.ctx, 10*time.Millisecond)
	defer cancel()
	if _, err := r.Wait(short, 1); err == nil {
		r.t.Fatal("Wait returned a queued task")
	}
	r.refused(errOf(r.Wait(r.ctx, 3)), ErrNotFound, "no task 3")

	var tasks []Task
	done := make(chan error)
	go func() {
		var err error
		tasks, err = r.Wait(r.ctx, 2, 1, 2)
		done <- err
	}()
	w := r.join("w")
	leases := r.claim(w, 2)
	r.equal([]bool{leases[0].Stream, leases[1].Stream}, []bool{false, true})
	var told []string
	for i := range 200 {
		told = append(told, fmt.Sprint(i))
		r.peer.Tell(Partial{Listener: leases[1].Listener, Data: []byte(told[i])})
	}
	r.report(w, nil, leases...)
	r.must(<-done)
	r.equal(heard, told)
	r.equal(fmt.Sprintf("%s %s %d", tasks[0].Stages[0].Output, tasks[1].Stages[0].Output, tasks[2].ID), `"2.0#1" "1.0#1" 2`)
}

const diamond = `
inputs: [image]
stages:
  - {name: start, handler: h, inputs: [image], outputs: [sketch, notes]}
  - {name: left, handler: h, inputs: [sketch, image], outputs: [mask]}
  - {name: right, handler: h, inputs: [start]}
  - {name: end, handler: h, inputs: [mask, right]}
`

func (r *rig) submitDiamond() {
	r.t.Helper()
	r.must(errOf(r.AddFile(r.ctx, File{ID: "cat", Purpose: PurposeTask})))
	r.must(errOf(r.Submit(r.ctx, Submission{Pipeline: r.parse(diamond), Params: []byte(`{"n":1}`), Inputs: map[string]string{"image": "cat"}})))
}

func stagesPassValuesAndFiles(r *rig) {
	r.submitDiamond()
	r.restart() // the pipeline now comes from the database
	w := r.join("w")
	r.is(1, "queued: queued waiting waiting waiting")
	first := r.claim(w, 9)
	r.report(w, hiccup, first...)
	start := r.claim(w, 9)
	folder := r.dataOf(1)
	r.equal(first[0].Outputs["sketch"], folder+"/0-1/sketch")
	r.equal(start[0].Subtask, runner.Subtask{ID: "1.0", Attempt: 2, Payload: []byte(`{"n":1}`), Inputs: map[string]string{"image": "files/cat"},
		Outputs: map[string]string{"sketch": folder + "/0-2/sketch", "notes": folder + "/0-2/notes"}})
	r.report(w, nil, start...)

	sides := r.claim(w, 9)
	r.equal(names(sides), "1.1#1 1.2#1")
	r.equal(sides[0].Inputs, map[string]string{"image": "files/cat", "sketch": folder + "/0-2/sketch"})
	r.report(w, nil, sides[1])
	held, err := r.Leases(r.ctx, "w")
	r.must(err)
	sides[0].Payload = nil
	r.equal(held, sides[:1])
	r.is(1, "running: succeeded running succeeded waiting")
	r.report(w, nil, sides[0])

	end := r.claim(w, 9)
	r.equal(string(end[0].Payload), `{"n":1,"results":{"left":"1.1#1","right":"1.2#1"}}`)
	r.report(w, nil, end...)
	r.is(1, "succeeded: succeeded succeeded succeeded succeeded")
	task := r.task(1)
	r.equal(task.Stages[0].Files, start[0].Outputs)
	r.equal(task.Stages[0].Failure, (*runner.Failure)(nil))
	r.refused(r.Cancel(r.ctx, 1), ErrConflict, "already succeeded")
	r.refused(r.Resume(r.ctx, 1), ErrConflict, "has succeeded")
}

func failureSkipsAndResumes(r *rig) {
	r.submitDiamond()
	w := r.join("w")
	r.report(w, nil, r.claim(w, 9)...)
	sides := r.claim(w, 9)
	other := r.submit(noop, 1, -1)
	r.report(w, mistake, sides[0])
	r.is(1, "running: succeeded failed running skipped")
	r.refused(r.Resume(r.ctx, 1), ErrConflict, "not ended")
	r.report(w, nil, sides[1])
	r.is(1, "failed: succeeded failed succeeded skipped")
	r.equal(r.task(1).Failure, mistake)
	r.is(other, "queued: queued")

	r.must(r.Resume(r.ctx, 1))
	r.is(1, "queued: succeeded queued succeeded waiting")
	for _, want := range []string{"1.1#2", "1.3#1", "2.0#1"} {
		leases := r.claim(w, 1)
		r.equal(names(leases), want)
		r.report(w, nil, leases...)
	}
	r.equal(r.task(1).Failure, (*runner.Failure)(nil))
}

func missingValue(r *rig) {
	r.submit(r.parse("stages: [{name: a, handler: h}, {name: b, model: m, url: /v1/embeddings, body: {input: {$from: a.text}}}]"), 2, 0)
	w := r.join("w")
	leases := r.claim(w, 2)
	r.must(errOf(r.Report(r.ctx, "w", []runner.Result{
		{ID: leases[0].ID, Attempt: 1, Output: []byte(`{}`)}, {ID: leases[1].ID, Attempt: 1, Output: []byte(`{"text": "\"hi\""}`)}})))
	leases = r.claim(w, 2, Offer{Runner: pipeline.Model("m")})
	r.equal(names(leases), "2.1#1")
	r.equal(string(leases[0].Payload), `{"url":"/v1/embeddings","body":{"input":"\"hi\""}}`)
	r.is(1, "failed: succeeded failed")
	r.equal(r.task(1).Failure, &runner.Failure{Code: pipeline.CodeMissingValue, Message: "stage b reads a.text, which is missing", Invalid: true})
}

func cancel(r *rig) {
	heard := r.overhear(r.peer)
	r.submitDiamond()
	heard(func(c Changes) bool { return len(c.Ready) == 1 && c.Ready[0] == "handler:h" })
	w := r.join("w")
	r.report(w, nil, r.claim(w, 9)...)
	left := r.claim(w, 1)
	r.must(r.Cancel(r.ctx, 1))
	r.must(r.Cancel(r.ctx, 1))
	heard(func(c Changes) bool {
		return fmt.Sprint(c.Revoked, c.Ended) == "[{w {1.1 1}}] [{1 cancelled}]" && c.Local == !r.shared
	})
	r.equal(r.report(w, nil, left...), []Verdict{Stale})
	r.is(1, "cancelled: succeeded cancelled cancelled cancelled")
	r.equal(names(r.claim(w, 9)), "")

	r.must(r.Resume(r.ctx, 1))
	r.equal(names(r.claim(w, 9)), "1.1#2 1.2#1")
	r.equal(r.report(w, runner.Cancelled, left...), []Verdict{Stale})
}
