package store

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"lockstep/runner"
	"lockstep/service/pipeline"
)

// state is that of a subtask. The numbers are stored.
type state int64

const (
	waiting state = iota
	ready
	suspect // ready, but suspected or pardoned
	running
	succeeded
	failed
	cancelled
	skipped
	states
)

func (s state) status() Status {
	return [states]Status{Waiting, Queued, Queued, Running, Succeeded, Failed, Cancelled, Skipped}[s]
}

// subtaskID is task * 64 + stage, so that a task's rows lie together and older tasks come first.
type subtaskID int64

func idOf(task int64, stage int) subtaskID { return subtaskID(task*pipeline.MaxStages + int64(stage)) }
func (id subtaskID) task() int64           { return int64(id) / pipeline.MaxStages }
func (id subtaskID) stage() int            { return int(id % pipeline.MaxStages) }

func (id subtaskID) String() string {
	return strconv.FormatInt(id.task(), 10) + "." + strconv.Itoa(id.stage())
}

// parseID returns 0, which no subtask has, for anything that String does not make.
func parseID(text string) subtaskID {
	before, after, _ := strings.Cut(text, ".")
	task, err := strconv.ParseUint(before, 10, 56)
	stage, err2 := strconv.ParseUint(after, 10, 6)
	if err != nil || err2 != nil {
		return 0
	}
	return idOf(int64(task), int(stage))
}

// newSalt returns the random part of the names of a task's files, if it makes any. Numbers alone
// would be those of another database on the same data store, or of a copy of this one.
func newSalt(p *pipeline.Pipeline) string {
	if !makesFiles(p) {
		return ""
	}
	return strings.ToLower(rand.Text())
}

func makesFiles(p *pipeline.Pipeline) bool {
	return slices.ContainsFunc(p.Stages, func(s pipeline.Stage) bool { return len(s.Outputs) > 0 })
}

// taskData is the name under which the files of a task's stages lie. A task that ran under schema 1 has no salt.
func taskData(task int64, salt string) string {
	name := "tasks/" + strconv.FormatInt(task, 10)
	if salt != "" {
		name += "-" + salt
	}
	return name
}

// outputs names the files of one attempt.
func outputs(id subtaskID, salt string, attempt int, stage *pipeline.Stage) map[string]string {
	if len(stage.Outputs) == 0 {
		return nil
	}
	names := make(map[string]string, len(stage.Outputs))
	for _, name := range stage.Outputs {
		names[name] = fmt.Sprintf("%s/%d-%d/%s", taskData(id.task(), salt), id.stage(), attempt, name)
	}
	return names
}

func encodeFailure(f *runner.Failure) []byte {
	text, _ := json.Marshal(f) // of strings and a bool
	return text
}

func decodeFailure(text []byte) (f *runner.Failure, err error) {
	if len(text) > 0 {
		err = json.Unmarshal(text, &f)
	}
	return f, err
}

// subtask is a row, less its output.
type subtask struct {
	id                               subtaskID
	lane                             *lane
	state                            state
	attempt, reported, used, crashed int
	worker                           string
	queued                           moment
	failure                          []byte
}

func (s *subtask) held() Held { return Held{s.id.String(), s.attempt} }

func (t *tx) subtasks(where string, args ...any) ([]subtask, error) {
	var lanes []int64
	subtasks, err := collect(t.ctx, t, func(r row, s *subtask) error {
		lanes = append(lanes, 0)
		return r.Scan((*int64)(&s.id), &lanes[len(lanes)-1], (*int64)(&s.state), &s.attempt, &s.reported, &s.used, &s.crashed,
			&s.worker, (*int64)(&s.queued), &s.failure)
	}, `SELECT id, lane, state, attempt, reported, used, crashed, worker, queued, failure FROM subtasks WHERE `+where, args...)
	for i := 0; i < len(subtasks) && err == nil; i++ {
		subtasks[i].lane, err = t.lane(lanes[i])
	}
	return subtasks, err
}

func (t *tx) stages(task int64) ([]subtask, error) {
	return t.subtasks(`id BETWEEN $1 AND $1 + 63 ORDER BY id`, int64(idOf(task, 0)))
}

// move writes a subtask in a new state, which is not running.
func (t *tx) move(s *subtask, to state, output []byte) {
	stage := s.lane.stage()
	if to == ready || to == suspect || s.state == running && (stage.Concurrency > 0 || s.crashed > 0) {
		t.news.Ready = include(t.news.Ready, stage.Runner)
	}
	var ended moment
	if to > running {
		ended = t.now
	} else {
		s.queued = t.now
	}
	s.lane.count(s.state, -1)
	s.lane.count(to, 1)
	s.state = to
	t.exec(`UPDATE subtasks SET state = $2, reported = $3, used = $4, crashed = $5, queued = $6, ended = $7, deadline = 0,
		failure = $8, output = $9 WHERE id = $1`, int64(s.id), to, s.reported, s.used, s.crashed, s.queued, ended, s.failure, output)
}

// conclude ends a lease with an output or a failure, and moves the task on.
func (t *tx) conclude(s *subtask, output []byte, f *runner.Failure) error {
	retries := s.lane.stage().Retries
	again := ready + state(min(s.crashed, 1))
	switch {
	case f == nil:
		s.failure = nil
		t.move(s, succeeded, output)
	case f.Code == runner.CodeInterrupted || f.Code == runner.CodeCancelled:
		t.move(s, again, nil)
	case f.Invalid || s.used >= retries:
		s.used, s.failure = s.used+1, encodeFailure(f)
		t.move(s, failed, nil)
	default:
		s.used, s.failure = s.used+1, encodeFailure(f)
		if s.used == retries && isCrash(f) {
			s.crashed, again = max(s.crashed, suspected), suspect
		}
		t.move(s, again, nil)
	}
	if len(s.lane.pipeline.Stages) == 1 {
		t.advance([]subtask{*s})
		return nil
	}
	stages, err := t.stages(s.id.task())
	if err == nil {
		t.advance(stages)
	}
	return err
}

// revoke tells a worker that its lease has ended.
func (t *tx) revoke(s *subtask) {
	t.news.Revoked = append(t.news.Revoked, Revocation{s.worker, s.held()})
}

// cancel ends a subtask, unless it has ended.
func (t *tx) cancel(s *subtask) {
	if s.state == running {
		t.revoke(s)
	}
	if s.state <= running {
		t.move(s, cancelled, nil)
	}
}

// advance queues the stages of a task whose needs are met, and ends the task if all have ended. After
// a failure nothing more starts, but running stages finish, so that a resume need not repeat them.
func (t *tx) advance(stages []subtask) {
	doomed := slices.ContainsFunc(stages, func(s subtask) bool { return s.state == failed })
	unmet := func(need int) bool { return stages[need].state != succeeded }
	var seen stateSet
	for i := range stages {
		switch s := &stages[i]; {
		case doomed && s.state < running:
			t.move(s, skipped, nil)
		case s.state == waiting && !slices.ContainsFunc(s.lane.stage().Needs, unmet):
			t.move(s, ready, nil)
		}
		seen[stages[i].state] = true
	}
	if status := seen.status(); status.Ended() {
		task := stages[0].id.task()
		t.news.Ended = append(t.news.Ended, Ending{task, status})
		if stages[0].lane.batch == "" {
			t.exec(`UPDATE tasks SET outcome = $2, ended = $3 WHERE id = $1`, task, string(status), t.now)
		}
	}
}

// stateSet is the states that the stages of a task are in.
type stateSet [states]bool

func (seen stateSet) status() Status {
	for _, s := range [...]state{running, ready, suspect, cancelled, failed} {
		if seen[s] {
			return s.status()
		}
	}
	return Succeeded
}
