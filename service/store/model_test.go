package store

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"lockstep/runner"
	"lockstep/service/pipeline"
)

// modelTask is the documented behaviour of a task, with no database.
type modelTask struct {
	id       int64
	priority int
	plan     *pipeline.Pipeline
	stages   []modelStage
}

type modelStage struct {
	status        Status
	attempt, used int
	worker        string
	output        string
	reported      int
}

func (m *modelTask) has(s Status) bool {
	return slices.ContainsFunc(m.stages, func(stage modelStage) bool { return stage.status == s })
}

func (m *modelTask) status() Status {
	for _, s := range []Status{Running, Queued, Cancelled, Failed} {
		if m.has(s) {
			return s
		}
	}
	return Succeeded
}

func (m *modelTask) settle() {
	for i := range m.stages {
		s, met := &m.stages[i], true
		for _, need := range m.plan.Stages[i].Needs {
			met = met && m.stages[need].status == Succeeded
		}
		if m.has(Failed) && (s.status == Waiting || s.status == Queued) {
			s.status = Skipped
		} else if s.status == Waiting && met {
			s.status = Queued
		}
	}
}

func (m *modelTask) end(i int, f *runner.Failure) {
	s := &m.stages[i]
	s.status = Queued
	if f == nil {
		s.status, s.output = Succeeded, fmt.Sprintf(`"%d.%d#%d"`, m.id, i, s.attempt)
	} else if f != runner.Interrupted {
		if s.used++; f.Invalid || s.used > m.plan.Stages[i].Retries {
			s.status = Failed
		}
	}
	m.settle()
}

// matchesModel makes seeded calls, with results that come late, twice or from the wrong worker.
func matchesModel(r *rig) {
	r.skipIfShort()
	random := rand.New(rand.NewPCG(6, 1))
	plans := []*pipeline.Pipeline{noop,
		r.parse("stages: [{name: a, handler: h, retries: 0}, {name: b, handler: h, inputs: [a], retries: 1}]"),
		r.parse("stages: [{name: c, handler: h}, {name: d, handler: h, concurrency: 2}, {name: e, handler: h, inputs: [c, d]}]")}
	workers := []Session{r.join("x"), r.join("y"), r.join("z")}
	var tasks []*modelTask
	type grant struct {
		Lease
		to int
	}
	var given []grant
	each := func(fn func(m *modelTask, i int, s *modelStage)) {
		for _, m := range tasks {
			for i := range m.stages {
				fn(m, i, &m.stages[i])
			}
		}
	}
	limited := func() (running int) {
		each(func(m *modelTask, i int, s *modelStage) {
			if m.plan.Stages[i].Concurrency > 0 && s.status == Running {
				running++
			}
		})
		return running
	}
	for step := range 1200 {
		w := random.IntN(len(workers))
		switch action := random.IntN(100); {
		case action < 10 || tasks == nil:
			m := &modelTask{plan: plans[random.IntN(len(plans))], priority: random.IntN(3)}
			m.id, m.stages = r.submit(m.plan, 1, m.priority), slices.Repeat([]modelStage{{status: Waiting}}, len(m.plan.Stages))
			m.settle()
			tasks = append(tasks, m)
		case action < 35:
			limit, lowest := 1+random.IntN(3), MaxPriority
			leases := r.claim(workers[w], limit)
			for _, l := range leases {
				id := parseID(l.ID)
				s := &tasks[id.task()-1].stages[id.stage()]
				r.equal([]any{s.status, l.Attempt}, []any{Queued, s.attempt + 1})
				s.status, s.attempt, s.worker, lowest = Running, l.Attempt, workers[w].Worker, min(lowest, l.Priority)
				given = append(given, grant{l, w})
			}
			full := limited() == 2
			r.equal(len(leases) <= limit && limited() <= 2, true)
			each(func(m *modelTask, i int, s *modelStage) {
				if s.status == Queued && (!full || m.plan.Stages[i].Concurrency == 0) && (len(leases) < limit || m.priority > lowest) {
					r.t.Fatalf("step %d: the claim %q passed over %d.%d", step, names(leases), m.id, i)
				}
			})
		case action < 86 && given != nil:
			g := given[len(given)-1-random.IntN(min(len(given), 12))]
			if random.IntN(8) > 0 {
				w = g.to
			}
			f, id := []*runner.Failure{nil, nil, nil, nil, hiccup, hiccup, mistake, runner.Interrupted}[random.IntN(8)], parseID(g.ID)
			m, want := tasks[id.task()-1], Stale
			if s := &m.stages[id.stage()]; s.status == Running && s.attempt == g.Attempt && s.worker == workers[w].Worker {
				s.reported, want = g.Attempt, Stored
				m.end(id.stage(), f)
			} else if s.reported == g.Attempt {
				want = Repeated
			}
			r.equal(r.report(workers[w], f, g.Lease), []Verdict{want})
		case action < 96:
			m, resume := tasks[len(tasks)-1-random.IntN(min(len(tasks), 10))], action%3 > 0
			was, call := m.status(), r.Cancel
			allowed := !was.Ended() || was == Cancelled
			if resume {
				call, allowed = r.Resume, was == Failed || was == Cancelled
			}
			r.equal(call(r.ctx, m.id) == nil, allowed)
			for i := range m.stages {
				if s := &m.stages[i]; allowed && resume && s.status != Succeeded {
					s.status, s.used = Waiting, 0
				} else if allowed && !s.status.Ended() {
					s.status = Cancelled
				}
			}
			m.settle()
		case action < 99:
			cause := []*runner.Failure{hiccup, runner.Interrupted}[action%2]
			r.must(r.Leave(r.ctx, workers[w], cause))
			each(func(m *modelTask, i int, s *modelStage) {
				if s.status == Running && s.worker == workers[w].Worker {
					m.end(i, cause)
				}
			})
			workers[w] = r.join(workers[w].Worker)
		default:
			r.restart()
		}
		if step%25 == 24 {
			r.agrees(tasks)
		}
	}
}

func (r *rig) agrees(model []*modelTask) {
	r.t.Helper()
	var got, want strings.Builder
	gotDepth, wantDepth := map[Status]int{}, map[Status]int{Waiting: 0, Queued: 0, Running: 0}
	for _, m := range slices.Backward(model) {
		for _, s := range m.stages {
			fmt.Fprintln(&want, m.id, m.status(), m.status().Ended(), s.status, s.attempt, s.output)
			if !s.status.Ended() {
				wantDepth[s.status]++
			}
		}
	}
	tasks, err := r.Tasks(r.ctx, Filter{})
	r.must(err)
	for _, task := range tasks {
		for _, s := range r.task(task.ID).Stages {
			fmt.Fprintln(&got, task.ID, task.Status, !task.Ended.IsZero(), s.Status, s.Attempt, string(s.Output))
		}
	}
	r.equal(got.String(), want.String())
	queues, err := r.Queues(r.ctx)
	r.must(err)
	for _, q := range append(queues, Queue{}) {
		gotDepth[Waiting] += q.Waiting
		gotDepth[Queued] += q.Queued
		gotDepth[Running] += q.Running
	}
	r.equal(gotDepth, wantDepth)
}
