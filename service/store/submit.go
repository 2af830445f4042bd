package store

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"

	"lockstep/service/pipeline"
)

// newTask is a Submission or a Line, ready to be written.
type newTask struct {
	*definition
	batch          string
	batchSerial    int64
	created        moment // of its batch, or 0 for now
	label          []byte
	keyHash        int64
	priority       int
	turn           int // of a Line
	listener       string
	files          []string
	inputs, params []byte
}

func checkPriority(priority int) error {
	if priority < -MaxPriority || priority > MaxPriority {
		return refuse(ErrInvalid, "the priority is %d; it must be from %d to %d", priority, -MaxPriority, MaxPriority)
	}
	return nil
}

// Submit queues all of the tasks or none, and returns their ids.
func (s *Store) Submit(ctx context.Context, submissions ...Submission) ([]int64, error) {
	tasks := make([]newTask, len(submissions))
	definitions := map[*pipeline.Pipeline]*definition{}
	for i, sub := range submissions {
		err := checkPriority(sub.Priority)
		if err != nil {
			return nil, err
		}
		if err := sub.Pipeline.Check(sub.Params, sub.Inputs); err != nil {
			if len(submissions) > 1 {
				return nil, refuse(ErrInvalid, "task %d of %d: %v", i+1, len(submissions), err)
			}
			return nil, refuse(ErrInvalid, "%v", err)
		}
		if definitions[sub.Pipeline] == nil {
			if definitions[sub.Pipeline], err = define(sub.Pipeline); err != nil {
				return nil, err
			}
		}
		task := &tasks[i]
		*task = newTask{definition: definitions[sub.Pipeline], priority: sub.Priority, listener: sub.Listener, params: sub.Params}
		if sub.Key != "" {
			task.label = []byte(sub.Key)
			task.keyHash = hash(task.label)
		}
		if len(sub.Inputs) > 0 {
			task.files = slices.Compact(slices.Sorted(maps.Values(sub.Inputs)))
			task.inputs, _ = json.Marshal(sub.Inputs) // of strings
		}
	}
	return written(ctx, s, func(t *tx) ([]int64, error) { return t.submit(tasks) })
}

// keyed is what must be the same when a key is submitted again.
type keyed struct {
	id, digest     int64
	priority       int
	inputs, params []byte
}

func (t *tx) keyed(tasks []newTask) (map[string]keyed, error) {
	var hashes []int64
	for i := range tasks {
		if tasks[i].keyHash != 0 {
			hashes = append(hashes, tasks[i].keyHash)
		}
	}
	if hashes == nil {
		return nil, nil
	}
	known := map[string]keyed{}
	return known, t.query(t.ctx, `SELECT label, id, pipeline, priority, inputs, params FROM tasks WHERE key_hash IN $1 AND key_hash <> 0`,
		[]any{hashes}, func(r row) error {
			var key []byte
			var k keyed
			err := r.Scan(&key, &k.id, &k.digest, &k.priority, &k.inputs, &k.params)
			known[string(key)] = k
			return err
		})
}

func (t *tx) submit(tasks []newTask) ([]int64, error) {
	known, err := t.keyed(tasks)
	if err != nil {
		return nil, err
	}
	last, err := t.counters()
	if err != nil {
		return nil, err
	}
	ids, fresh, subtasks := make([]int64, len(tasks)), make([]newTask, 0, len(tasks)), 0
	for i, task := range tasks {
		if k, ok := known[string(task.label)]; ok {
			if k.digest != task.digest || k.priority != task.priority || !bytes.Equal(k.inputs, task.inputs) || !bytes.Equal(k.params, task.params) {
				return nil, refuse(ErrConflict, "the key %q belongs to a different task; use a new key for a new task", task.label)
			}
			ids[i] = k.id
			continue
		}
		for _, id := range task.files {
			if _, err := file(t.ctx, t, id); err != nil {
				return nil, err
			}
		}
		fresh, subtasks = append(fresh, task), subtasks+len(task.Stages)
		if ids[i] = last.task + int64(len(fresh)); task.keyHash != 0 {
			known[string(task.label)] = keyed{ids[i], task.digest, task.priority, task.inputs, task.params}
		}
	}
	if err := t.checkDepth(subtasks); err != nil {
		return nil, err
	}
	return ids, t.insert(fresh)
}

func (t *tx) checkDepth(more int) error {
	limit, depth := t.store.options.MaxQueued, 0
	if limit == 0 || more == 0 {
		return nil
	}
	if err := t.loadLanes(); err != nil {
		return err
	}
	for _, l := range t.lanes {
		if l.batch == "" {
			depth += l.unfinished()
		}
	}
	if depth+more > limit {
		return refuse(ErrFull, "the queue holds %d subtasks, and %d more would pass its limit of %d; try again later", depth, more, limit)
	}
	return nil
}

// insert writes tasks under the next ids.
func (t *tx) insert(tasks []newTask) error {
	last, err := t.counters()
	if err != nil {
		return err
	}
	lanes := map[laneKey]*lane{}
	for i := range tasks {
		task := &tasks[i]
		last.task++
		t.exec(`INSERT INTO tasks VALUES ($1, $2, $3, $4, $5, $6, $7, '', $8, 0, $9, $10, $11)`,
			last.task, task.batchSerial, task.label, task.keyHash, task.digest, task.priority, task.listener, cmp.Or(task.created, t.now),
			task.inputs, task.params, newSalt(task.Pipeline))
		for _, id := range task.files {
			t.exec(`INSERT INTO task_files VALUES ($1, $2)`, id, last.task)
		}
		for index := range task.Stages {
			key, stage := laneKey{task.batch, task.digest, index, task.priority}, &task.Stages[index]
			if lanes[key] == nil {
				if lanes[key], err = t.laneFor(key, task.definition); err != nil {
					return err
				}
			}
			first := waiting
			if len(stage.Needs) == 0 {
				first = ready
				t.news.Ready = include(t.news.Ready, stage.Runner)
			}
			lanes[key].count(first, 1)
			t.exec(`INSERT INTO subtasks (id, lane, state, queued, turn) VALUES ($1, $2, $3, $4, $5)`,
				int64(idOf(last.task, index)), lanes[key].id, first, t.now, task.turn)
		}
	}
	return nil
}
