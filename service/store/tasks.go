package store

import (
	"cmp"
	"context"
	"math"
	"slices"
)

func noTask(id int64) error {
	return refuse(ErrNotFound, "there is no task %d; it may have been pruned", id)
}

// Task returns a task with its data.
func (s *Store) Task(ctx context.Context, id int64) (Task, error) {
	tasks, err := s.Get(ctx, id)
	if err != nil {
		return Task{}, err
	}
	return tasks[0], nil
}

// Get returns a task with its data for each id.
func (s *Store) Get(ctx context.Context, ids ...int64) ([]Task, error) {
	found, err := s.view(ctx, ids, true)
	if err != nil {
		return nil, err
	}
	tasks := make([]Task, len(ids))
	for i, id := range ids {
		if found[id] == nil {
			return nil, noTask(id)
		}
		tasks[i] = *found[id]
	}
	return tasks, nil
}

// Tasks lists the tasks that a filter selects, without their data. A Limit of 0 is none.
func (s *Store) Tasks(ctx context.Context, f Filter) (tasks []Task, err error) {
	where := ""
	switch f.Status {
	case "":
	case Succeeded, Failed, Cancelled:
		where = `AND outcome = '` + string(f.Status) + `'`
	case Running:
		where = `AND id IN (SELECT id / 64 FROM subtasks WHERE state = ` + sqlRunning + `)`
	case Queued:
		where = `AND ended = 0 AND NOT EXISTS (SELECT 1 FROM subtasks s WHERE s.id BETWEEN t.id * 64 AND t.id * 64 + 63 AND s.state + 0 = ` + sqlRunning + `)`
	default:
		return nil, refuse(ErrInvalid, "no task has the status %q; use queued, running, succeeded, failed or cancelled", f.Status)
	}
	ids, err := collect(ctx, s.engine, column[int64], `SELECT id FROM tasks t WHERE batch = 0 AND id < $1 `+where+` ORDER BY id DESC LIMIT $2`,
		cmp.Or(f.Before, math.MaxInt64), cmp.Or(f.Limit, math.MaxInt))
	if err != nil {
		return nil, err
	}
	found, err := s.view(ctx, ids, false)
	for _, id := range ids {
		if t := found[id]; t != nil && (f.Status == "" || t.Status == f.Status) { // it may have changed meanwhile
			tasks = append(tasks, *t)
		}
	}
	return tasks, err
}

// view reads tasks in one statement, so that each is as one commit left it. "batch + 0" keeps SQLite off that index.
func (s *Store) view(ctx context.Context, ids []int64, withData bool) (map[int64]*Task, error) {
	data := `NULL, NULL`
	if withData {
		data = `CASE WHEN s.id = t.id * 64 THEN t.params END, s.output`
	}
	type stageRow struct {
		Stage
		id                                 subtaskID
		state                              state
		digest                             int64
		priority                           int
		created, taskEnded, started, ended int64
		salt                               string
		key, params, failure               []byte
	}
	bytes, asked := 0, make(map[int64]int, len(ids))
	for _, id := range ids {
		asked[id]++
	}
	rows, err := collect(ctx, s.engine, func(r row, v *stageRow) error {
		err := r.Scan((*int64)(&v.id), &v.key, &v.salt, &v.digest, &v.priority, &v.created, &v.taskEnded,
			(*int64)(&v.state), &v.Attempt, &v.Worker, &v.started, &v.ended, &v.failure, &v.params, &v.Output)
		if bytes += asked[v.id.task()] * (len(v.params) + len(v.Output)); bytes > MaxReadBytes && len(ids) > 1 {
			return refuse(ErrLarge, "these %d tasks hold more than %d MiB of params and outputs; ask for fewer at a time", len(ids), MaxReadBytes>>20)
		}
		return err
	}, `SELECT s.id, t.label, t.salt, t.pipeline, t.priority, t.created, t.ended, s.state, s.attempt, s.worker, s.started, s.ended, s.failure, `+data+`
		FROM tasks t LEFT JOIN subtasks s ON s.id BETWEEN t.id * 64 AND t.id * 64 + 63 WHERE t.id IN $1 AND t.batch + 0 = 0`, ids)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(rows, func(a, b stageRow) int { return cmp.Compare(a.id, b.id) })
	tasks := make(map[int64]*Task, len(ids))
	var task *Task
	var seen stateSet
	for i := range rows {
		v := &rows[i]
		p, err := s.pipeline(ctx, s.engine, v.digest)
		if err == nil {
			v.Failure, err = decodeFailure(v.failure)
		}
		if err != nil {
			return nil, err
		}
		if v.id.stage() == 0 {
			task, seen = &Task{ID: v.id.task(), Key: string(v.key), Pipeline: p.Name, Priority: v.priority, Params: v.params,
				Created: moment(v.created).time(), Ended: moment(v.taskEnded).time()}, stateSet{}
			tasks[task.ID] = task
		}
		stage := &p.Stages[v.id.stage()]
		v.Name, v.Runner, v.Status, v.Started, v.Ended = stage.Name, stage.Runner, v.state.status(), moment(v.started).time(), moment(v.ended).time()
		if v.state == succeeded {
			v.Files = outputs(v.id, v.salt, v.Attempt, stage)
		} else if v.state == failed && task.Failure == nil {
			task.Failure = v.Failure
		}
		seen[v.state] = true
		task.Stages, task.Status = append(task.Stages, v.Stage), seen.status()
	}
	return tasks, nil
}

// task returns the outcome of a task, if it has one, the ids of its input files, and its stages.
func (t *tx) task(id int64) (outcome Status, files map[string]string, stages []subtask, err error) {
	var found int
	var inputs []byte
	err = t.query(t.ctx, `SELECT 1, outcome, inputs FROM tasks WHERE id = $1 AND batch = 0`, []any{id}, into(&found, (*string)(&outcome), &inputs))
	if err == nil && found == 0 {
		err = noTask(id)
	}
	if err == nil {
		files, err = inputFiles(inputs)
	}
	if err == nil {
		stages, err = t.stages(id)
	}
	return outcome, files, stages, err
}

// Cancel ends a task at once, and revokes its leases. It may be repeated.
func (s *Store) Cancel(ctx context.Context, id int64) error {
	return s.write(ctx, func(t *tx) error {
		outcome, _, stages, err := t.task(id)
		if err != nil || outcome == Cancelled {
			return err
		} else if outcome != "" {
			return refuse(ErrConflict, "task %d has already %s", id, outcome)
		}
		for i := range stages {
			t.cancel(&stages[i])
		}
		t.advance(stages)
		return nil
	})
}

// Resume queues the stages of a failed or cancelled task that did not succeed, with their retries restored.
func (s *Store) Resume(ctx context.Context, id int64) error {
	return s.write(ctx, func(t *tx) error {
		outcome, files, stages, err := t.task(id)
		if err != nil {
			return err
		} else if outcome != Failed && outcome != Cancelled {
			return refuse(ErrConflict, "task %d has %s; only a failed or cancelled task can be resumed", id, cmp.Or(outcome, "not ended"))
		}
		for _, name := range files {
			if _, err := file(t.ctx, t, name); err != nil {
				return err
			}
		}
		var again []*subtask
		for i := range stages {
			if stages[i].state != succeeded {
				again = append(again, &stages[i])
			}
		}
		if err := t.checkDepth(len(again)); err != nil {
			return err
		}
		for _, sub := range again {
			sub.used, sub.crashed, sub.failure = 0, 0, nil
			t.move(sub, waiting, nil)
		}
		t.exec(`UPDATE tasks SET outcome = '', ended = 0 WHERE id = $1`, id)
		t.advance(stages)
		return nil
	})
}
