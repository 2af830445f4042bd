package store

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/source/feed"
)

func claimOrder(r *rig) {
	other := pipeline.Single(pipeline.Model("m"))
	r.submit(noop, 1, -5)
	r.submit(other, 1, 0)
	r.submit(noop, 2, 0)
	r.submit(noop, 1, 7)
	r.submit(noop, 1, MaxPriority)
	r.submit(pipeline.Single(pipeline.Handler("absent")), 1, 9)
	w, both := r.join("w"), []Offer{noopOffer[0], {Runner: pipeline.Model("m")}}
	r.equal(names(r.claim(w, 0)), "")
	r.equal(names(r.claim(w, 9, Offer{Runner: "handler:h", Urgent: true})), "6.0#1")
	r.equal(names(r.claim(w, 3, both...)), "5.0#1 2.0#1 3.0#1")
	r.equal(names(r.claim(w, 9, both...)), "4.0#1 1.0#1")
}

func fencing(r *rig) {
	r.submit(noop, 1, 0)
	a, b := r.join("a"), r.join("b")
	old := r.claim(a, 1)
	r.watchSilence(silenceLimit, b)
	current := r.claim(b, 1)
	r.equal(names(current), "1.0#2")
	r.equal(r.report(a, nil, old[0], current[0]), []Verdict{Stale, Stale})
	r.equal(r.report(b, nil, old[0], current[0], current[0]), []Verdict{Stale, Stored, Repeated})
	r.equal(r.report(b, mistake, current...), []Verdict{Repeated})
	r.equal(r.report(a, mistake, old...), []Verdict{Stale})
	for _, id := range []string{"", "1", "0.64", "9.0", "-1.0", "x.y"} {
		r.equal(r.report(b, nil, Lease{Subtask: runner.Subtask{ID: id, Attempt: 2}}), []Verdict{Stale})
	}
	r.equal(string(r.task(1).Stages[0].Output), `"1.0#2"`)
}

func retries(r *rig) {
	r.submit(noop, 1, 0)
	w := r.join("w")
	for _, f := range []*runner.Failure{runner.Interrupted, hiccup, runner.Interrupted, runner.Interrupted, crash, runner.Interrupted} {
		leases := r.claim(w, 1)
		r.equal(r.report(w, f, leases[0], leases[0]), []Verdict{Stored, Repeated})
		r.is(1, "queued: queued")
	}
	r.equal(r.task(1).Stages[0].Failure, crash)
	r.report(w, hiccup, r.claim(w, 1)...)
	r.is(1, "failed: failed")
	r.equal(r.task(1).Failure, hiccup)

	r.must(r.Resume(r.ctx, 1))
	r.report(w, hiccup, r.claim(w, 1)...)
	r.equal(names(r.claim(w, 1)), "1.0#9")
}

func poisonGoesAlone(r *rig) {
	r.submit(noop, 20, 0)
	w := r.join("w")
	for leases := r.claim(w, 8); len(leases) > 0; leases = r.claim(w, 8) {
		leases = append(leases, r.claim(w, 8-len(leases))...)
		if slices.ContainsFunc(leases, func(l Lease) bool { return l.ID == "3.0" }) {
			r.report(w, crash, leases...)
		} else {
			r.report(w, nil, leases...)
		}
	}
	succeeded, err := r.Tasks(r.ctx, Filter{Status: Succeeded})
	r.must(err)
	r.equal(len(succeeded), 19)
	r.equal(r.task(3).Failure, crash)
	r.equal(r.task(3).Stages[0].Attempt, 3) // it had its third alone, so it got no more
}

// A worker runs what it holds in order, and fetches ahead. Every tenth task kills it.
func crashesFailOnlyTheirCause(r *rig) {
	const tasks, ahead = 60, 16
	r.submit(noop, tasks, 0)
	deadly := func(task int64) bool { return task%10 == 0 }
	w, crashes := r.join("w"), 0
	for held := r.claim(w, ahead); len(held) > 0; held = append(held, r.claim(w, ahead-len(held))...) {
		if !deadly(parseID(held[0].ID).task()) {
			r.report(w, nil, held[0])
			held = held[1:]
			continue
		}
		if crashes++; crashes%2 == 0 {
			r.report(w, crash, held...)
		} else {
			r.must(r.Leave(r.ctx, w, &runner.Failure{Code: CodeWorkerLost}))
		}
		w, held = r.join("w"), nil
	}
	for id := int64(1); id <= tasks; id++ {
		if task := r.task(id); !task.Status.Ended() || deadly(id) != (task.Status == Failed) || task.Stages[0].Attempt > 4 {
			r.t.Errorf("task %d has %s after %d attempts", id, task.Status, task.Stages[0].Attempt)
		}
	}
}

func pardonedSubtaskRunsAlone(r *rig) {
	r.submit(noop, 2, 0)
	busy, other := r.join("busy"), r.join("other")
	r.report(busy, hiccup, r.claim(busy, 1)...)
	r.report(busy, hiccup, r.claim(busy, 1)...)
	doomed := r.claim(other, 2)
	r.submit(noop, 3, 1)
	inHand := r.claim(busy, 1)
	r.report(other, crash, doomed...)
	r.is(1, "queued: queued")

	r.equal(names(r.claim(busy, 9)), "") // not even work of a higher priority, which could keep it busy for ever
	r.submit(noop, 1, MaxPriority)
	r.equal(names(r.claim(busy, 9)), "6.0#1")
	r.report(busy, nil, inHand...)
	r.equal(names(r.claim(busy, 9)), "1.0#4")
	r.equal(names(r.claim(busy, 9)), "")
	r.equal(names(r.claim(other, 9)), "4.0#1 5.0#1 2.0#2")

	r.must(r.Leave(r.ctx, busy, crash))
	r.is(1, "failed: failed")
}

func silentWorker(r *rig) {
	r.submit(r.parse("stages: [{name: a, handler: h, retries: 1}]"), 2, 0)
	quiet, alive := r.join("quiet"), r.join("alive")
	r.claim(quiet, 1)
	kept := r.claim(alive, 1)

	// Time for which the server was down or frozen counts for little.
	r.watchSilence(silenceLimit*3/4, alive)
	r.pass(time.Hour)
	r.restart()
	r.watchSilence(0)
	r.pass(time.Hour)
	r.watchSilence(silenceLimit/2, alive)
	r.is(1, "running: running")

	r.watchSilence(silenceLimit/4, alive)
	r.is(1, "queued: queued")
	orders, err := r.Heartbeat(r.ctx, Beat{Session: quiet}, Beat{Session: alive})
	r.must(err)
	r.equal(orders, []Reply{{Gone: true}, {}})
	r.equal(r.report(alive, nil, kept...), []Verdict{Stored})

	r.claim(alive, 1)
	r.watchSilence(silenceLimit)
	r.equal(r.task(1).Failure, &runner.Failure{Code: CodeWorkerLost, Message: "worker alive was silent for 20s"})
}

func rejoin(r *rig) {
	r.submit(r.parse("stages: [{name: a, handler: h, retries: 0}]"), 3, 0)
	old := r.join("w")
	r.claim(old, 3)
	r.must(r.Cancel(r.ctx, 2))
	w, stale, err := r.Join(r.ctx, "w", nil, []Held{{"1.0", 1}, {"2.0", 1}})
	r.must(err)
	r.equal(stale, []Held{{"2.0", 1}})
	r.is(1, "running: running")
	r.is(3, "queued: queued")

	_, _, err = r.peer.Claim(r.ctx, old, noopOffer, 1)
	r.refused(err, ErrSession, "has ended")
	r.must(r.Leave(r.ctx, old, crash))
	r.is(1, "running: running")
	r.must(r.Leave(r.ctx, w, nil))
	r.is(1, "queued: queued")

	again := r.join("w")
	r.equal(again.Epoch > w.Epoch, true)
	r.claim(again, 1)
	r.must(r.Leave(r.ctx, again, crash))
	r.is(1, "failed: failed")
}

func orders(r *rig) {
	heard := r.overhear(r.peer)
	r.submit(noop, 3, 0)
	start := r.options.Now()
	a, _, err := r.Join(r.ctx, "a", json.RawMessage(`{"host":"n1"}`), nil)
	r.must(err)
	b := r.join("b")
	held := r.claim(a, 1)
	r.pass(time.Second)
	r.must(errOf(r.Heartbeat(r.ctx, Beat{a, json.RawMessage(`{"cpu":1}`)}, Beat{Session: a})))
	r.must(errOf(r.Order(r.ctx, "b", feed.Orders{Stop: true})))
	ids, err := r.Order(r.ctx, "", feed.Orders{Drain: true})
	r.must(err)
	r.equal(ids, []string{"a", "b"})
	heard(func(c Changes) bool { return slices.Equal(c.Workers, ids) })
	workers, err := r.peer.Workers(r.ctx)
	r.must(err)
	r.equal(workers, []Worker{
		{ID: "a", Info: []byte(`{"host":"n1"}`), Status: []byte(`{"cpu":1}`), Orders: feed.Orders{Drain: true}, Leases: 1, Joined: start, Seen: r.options.Now()},
		{ID: "b", Orders: feed.Orders{Stop: true}, Joined: start, Seen: start},
	})
	r.equal(names(r.claim(a, 1))+names(r.claim(b, 1))+names(r.claim(r.join("b"), 1)), "")
	r.equal(r.report(a, nil, held...), []Verdict{Stored})
	r.equal(names(r.claim(r.join("c"), 1)), "2.0#1")
	r.refused(errOf(r.Order(r.ctx, "a", feed.Orders{Model: "m"})), ErrInvalid, "drain or stop")
}

func largeClaimsAreCut(r *rig) {
	large := Submission{Pipeline: noop, Params: []byte(`{"x":"` + strings.Repeat("x", maxClaimBytes/2) + `"}`)}
	r.must(errOf(r.Submit(r.ctx, large, large, large)))
	w := r.join("w")
	r.equal(names(r.claim(w, 9)), "1.0#1 2.0#1")
	r.equal(names(r.claim(w, 9)), "3.0#1")
}

func concurrency(r *rig) {
	p := r.parse("stages: [{name: a, handler: h, concurrency: 2}]")
	r.submit(p, 2, 0)
	r.submit(p, 1, 1)
	a, b := r.join("a"), r.join("b")
	leases := r.claim(a, 9)
	r.equal(names(leases), "3.0#1 1.0#1")
	r.equal(names(r.claim(b, 9)), "")
	heard := r.overhear(r.Store)
	r.report(a, nil, leases[0])
	heard(func(c Changes) bool { return len(c.Ready) == 1 && len(c.Ended) == 1 })
	r.equal(names(r.claim(b, 9)), "2.0#1")
}

func batching(r *rig) {
	p, w := r.parse("stages: [{name: a, handler: h, batch_size: 3, batch_deadline: 5s}]"), r.join("w")
	claim := func(limit int) string {
		leases, again, err := r.Claim(r.ctx, w, noopOffer, limit)
		r.must(err)
		return fmt.Sprint(names(leases), "/", again)
	}
	r.submit(p, 1, 0)
	r.pass(2 * time.Second)
	r.submit(p, 1, 0)
	r.equal(claim(9), "/3s")
	r.submit(p, 2, 0)
	r.equal(claim(9), "1.0#1 2.0#1 3.0#1/0s")
	r.submit(noop, 1, 0)
	r.equal(claim(9), "5.0#1/5s") // a batch that is filling holds nothing else up
	r.pass(5 * time.Second)
	r.equal(claim(9), "4.0#1/0s")
	r.submit(p, 2, 0)
	r.equal(claim(2), "6.0#1 7.0#1/0s") // it is as full as this worker can take
}

func timeout(r *rig) {
	heard := r.overhear(r.peer)
	r.submit(r.parse("stages: [{name: a, handler: h, timeout: 10s, retries: 1}]"), 1, 0)
	w := r.join("w")
	r.watchSilence(time.Minute, w) // time in the queue does not count
	first := r.claim(w, 1)
	r.watchSilence(5*time.Second, w)
	r.is(1, "running: running")
	r.watchSilence(5*time.Second, w)
	heard(func(c Changes) bool { return slices.Contains(c.Revoked, Revocation{"w", Held{"1.0", 1}}) })
	r.equal(r.report(w, nil, first...), []Verdict{Stale})
	r.claim(w, 1)
	r.watchSilence(10*time.Second, w)
	r.equal(r.task(1).Failure, &runner.Failure{Code: CodeTimeout, Message: "stage a passed its timeout of 10s on worker w"})
}

// manyWorkers has calls share commits, and on PostgreSQL has two servers race.
func manyWorkers(r *rig) {
	r.skipIfShort()
	const workers, each = 8, 40
	p := r.parse("stages: [{name: a, handler: h}, {name: b, handler: h}, {name: c, handler: h, inputs: [a, b]}]")
	var stored atomic.Int64
	var group sync.WaitGroup
	errs := make([]error, workers)
	for i := range workers {
		s, w := []*Store{r.Store, r.peer}[i%2], r.join(fmt.Sprint(i))
		work := func() error {
			for n := 0; ; n++ {
				if n < each {
					if _, err := s.Submit(r.ctx, Submission{Pipeline: p, Params: []byte(`{}`), Key: fmt.Sprint(i/2, "-", n)}); err != nil {
						return err
					}
				}
				leases, _, err := s.Claim(r.ctx, w, noopOffer, 5)
				if err != nil || n >= each && leases == nil {
					return err
				}
				var results []runner.Result
				for _, l := range leases {
					results = append(results, runner.Result{ID: l.ID, Attempt: l.Attempt})
				}
				verdicts, err := s.Report(r.ctx, w.Worker, results)
				if err != nil || slices.ContainsFunc(verdicts, func(v Verdict) bool { return v != Stored }) {
					return fmt.Errorf("verdicts %v, error %w", verdicts, err)
				}
				stored.Add(int64(len(verdicts)))
			}
		}
		group.Go(func() { errs[i] = work() })
	}
	group.Wait()
	r.equal(errs, make([]error, workers))
	tasks, err := r.Tasks(r.ctx, Filter{Status: Succeeded})
	r.must(err)
	r.equal([]int{len(tasks), int(stored.Load())}, []int{workers / 2 * each, workers / 2 * each * 3})
}

// The rig's clock starts on 2027-01-15, at 08:00 UTC.
func chatsKeepTheirDate(r *rig) {
	const chat, day = `{"url":"/v1/chat/completions","body":{}}`, 24 * time.Hour
	model := Offer{Runner: pipeline.Model("m")}
	r.startBatch("b", 1)
	r.pass(day)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, []Line{{CustomID: "a", Runner: model.Runner, Payload: []byte(chat)}})))
	r.must(errOf(r.Submit(r.ctx, Submission{Pipeline: pipeline.Single(model.Runner), Params: []byte(chat)}, Submission{Pipeline: noop, Params: []byte(chat)})))
	w := r.join("w")
	for range 2 {
		r.pass(day)
		leases := r.claim(w, 3, model, noopOffer[0])
		r.equal(len(leases), 3)
		for i, want := range []string{`{"date":"2027-01-15",` + chat[1:], `{"date":"2027-01-16",` + chat[1:], chat} {
			r.equal(string(leases[i].Payload), want)
		}
		r.report(w, hiccup, leases...)
	}
}
