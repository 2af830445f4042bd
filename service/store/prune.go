package store

import (
	"context"
	"errors"
	"time"

	"lockstep/internal/blob"
)

// chunk is the rows that one step of a long job handles, so that leases are not held up.
const chunk = 1000

const (
	// uploadLife is how long an upload may go without a record. A younger one may be under way on another server.
	uploadLife = 24 * time.Hour
	// callLife is how long the caller of an urgent task has to read how it ended.
	callLife = 5 * time.Minute
	// tombstoneLife is how long a list can go on from something that has been deleted.
	tombstoneLife = 24 * time.Hour
)

// Prune deletes the tasks and batches that ended before a time, with the files that their stages made and
// the uploads that only they used. A batch's input and output files stay. It returns the number of tasks
// and lines deleted. If it is cut short, the next call finishes its work.
//
// Whatever the time, it also deletes what a killed server left: uploads without a record, drafts, and tasks of MaxPriority.
func (s *Store) Prune(ctx context.Context, before time.Time, data blob.Store) (deleted int, err error) {
	cutoff := momentOf(before)
	data.Tidy()
	for after, more := int64(0), true; more; {
		var step pruned
		err := s.deleteSome(ctx, func(t *tx, budget int) (err error) {
			step, err = t.pruneTasks(after, cutoff, budget)
			return err
		})
		if err != nil {
			return deleted, err
		}
		deleted, after, more = deleted+step.deleted, step.last, step.more
	}
	dataErr := s.pruneData(ctx, cutoff, data) // first, since on a full disk that makes room for the rest
	lines, err := s.pruneBatches(ctx, cutoff)
	return deleted + lines, errors.Join(dataErr, err)
}

func (s *Store) pruneData(ctx context.Context, cutoff moment, data blob.Store) error {
	if err := s.write(ctx, func(t *tx) error { return errors.Join(t.pruneUploads(cutoff), t.pruneLeftovers()) }); err != nil {
		return err
	}
	for {
		names, err := collect(ctx, s.engine, column[string], `SELECT name FROM garbage LIMIT $1`, chunk)
		if err == nil && names != nil {
			err = s.deleteData(ctx, data, names...)
		}
		if err != nil || len(names) < chunk {
			return err
		}
	}
}

// taskBytes is the size of the params and outputs of the task t.
const taskBytes = `COALESCE(LENGTH(params), 0) +
	(SELECT COALESCE(SUM(LENGTH(output)), 0) FROM subtasks s WHERE s.id BETWEEN t.id * 64 AND t.id * 64 + 63)`

type pruned struct {
	deleted int
	last    int64 // the last task looked at
	more    bool
}

// pruneTasks looks at one chunk of tasks. Ids follow the time of submission, so it can stop at the first young one.
func (t *tx) pruneTasks(after int64, cutoff moment, budget int) (step pruned, err error) {
	type taskRow struct {
		id, digest     int64
		created, ended moment
		inputs         []byte
		salt           string
		size           int
	}
	rows, err := collect(t.ctx, t, func(r row, v *taskRow) error {
		return r.Scan(&v.id, &v.digest, &v.created, &v.ended, &v.inputs, &v.salt, &v.size)
	}, `SELECT id, pipeline, created, ended, inputs, salt, `+taskBytes+` FROM tasks t WHERE batch = 0 AND id > $1 ORDER BY id LIMIT $2`, after, chunk)
	if err != nil {
		return step, err
	}
	var tasks, subtasks []int64
	for _, v := range rows {
		if budget <= 0 {
			break
		}
		step.last, step.more = v.id, v.created < cutoff
		if v.ended == 0 || v.ended >= cutoff {
			continue
		}
		p, err := t.store.pipeline(t.ctx, t, v.digest)
		var files map[string]string
		if err == nil {
			files, err = inputFiles(v.inputs)
		}
		if err != nil {
			return step, err
		}
		for _, id := range files {
			t.exec(`DELETE FROM task_files WHERE file = $1 AND task = $2`, id, v.id)
		}
		if makesFiles(p) {
			if err := t.discardOutputs(v.id, v.salt); err != nil {
				return step, err
			}
		}
		tasks = append(tasks, v.id)
		budget -= v.size + rowBytes
		for stage := range p.Stages {
			subtasks = append(subtasks, int64(idOf(v.id, stage)))
		}
	}
	t.deleteTasks(tasks, subtasks)
	step.deleted = len(tasks)
	return step, nil
}

// discardOutputs discards the files that a task's stages made.
func (t *tx) discardOutputs(task int64, salt string) error {
	if salt != "" {
		t.discard(taskData(task, salt))
		return nil
	}
	// A folder with so plain a name as tasks/1 may hold files that are not ours.
	stages, err := t.stages(task)
	for _, s := range stages {
		for attempt := 1; attempt <= s.attempt; attempt++ {
			for _, name := range outputs(s.id, salt, attempt, s.lane.stage()) {
				t.discard(name)
			}
		}
	}
	return err
}

func (t *tx) deleteTasks(tasks, subtasks []int64) {
	t.exec(`DELETE FROM tasks WHERE id IN $1`, tasks)
	t.exec(`DELETE FROM subtasks WHERE id IN $1`, subtasks)
}

// deletePlain deletes tasks of one stage without files.
func (t *tx) deletePlain(tasks []int64) {
	subtasks := make([]int64, len(tasks))
	for i, id := range tasks {
		subtasks[i] = int64(idOf(id, 0))
	}
	t.deleteTasks(tasks, subtasks)
}

// pruneBatches returns the number of lines that it has deleted.
func (s *Store) pruneBatches(ctx context.Context, cutoff moment) (int, error) {
	err := s.writeToFree(ctx, func(t *tx) error {
		t.exec(`UPDATE batches SET erasure = `+sqlErasureBegun+` WHERE erasure = `+sqlErasureNone+` AND ended > 0 AND ended < $1`, cutoff)
		return nil
	})
	if err != nil {
		return 0, err
	}
	lines, err := s.eraseLines(ctx)
	if err != nil {
		return lines, err
	}
	return lines, s.writeToFree(ctx, func(t *tx) error {
		ids, err := collect(t.ctx, t, column[string], `SELECT id FROM batches WHERE erasure = `+sqlErasureDone+` AND ended > 0 AND ended < $1`, cutoff)
		for _, id := range ids {
			t.exec(`DELETE FROM lanes WHERE batch = $1`, id)
			t.unlist("batches", id)
		}
		return err
	})
}

func (t *tx) pruneUploads(cutoff moment) error {
	unused, err := files(t.ctx, t, `purpose = $1 AND created < $2 AND NOT EXISTS (SELECT 1 FROM task_files WHERE file = files.id)
		AND NOT EXISTS (SELECT 1 FROM batches WHERE ended = 0 AND input_file = files.id)`, PurposeTask, cutoff)
	for _, f := range unused {
		t.deleteFile(f.ID)
	}
	return err
}

func (t *tx) pruneLeftovers() error {
	since := t.now.add(-uploadLife)
	uploads, err := collect(t.ctx, t, column[string], `SELECT id FROM expected_files e WHERE since < $1 AND NOT EXISTS (SELECT 1 FROM files WHERE id = e.id)`, since)
	if err != nil {
		return err
	}
	for _, id := range uploads {
		t.discard(File{ID: id}.Blob())
	}
	t.exec(`DELETE FROM expected_files WHERE since < $1`, since)
	t.exec(`DELETE FROM tombstones WHERE since < $1`, t.now.add(-tombstoneLife))
	calls, err := collect(t.ctx, t, column[int64], `SELECT id FROM tasks WHERE priority = `+sqlMaxPriority+` AND batch + 0 = 0 AND ended > 0 AND ended < $1`, t.now.add(-callLife))
	t.deletePlain(calls)
	return err
}

// Forget cancels a task of one stage without files, unless it has ended, and deletes it.
func (s *Store) Forget(ctx context.Context, id int64) error {
	return s.write(ctx, func(t *tx) error {
		outcome, _, stages, err := t.task(id)
		if err != nil {
			return err
		}
		if outcome == "" {
			t.cancel(&stages[0])
			t.advance(stages)
		}
		t.deletePlain([]int64{id})
		return nil
	})
}

// discard notes data to be deleted, in the commit that drops its rows, so that a crash leaves none behind.
func (t *tx) discard(name string) {
	t.exec(`INSERT INTO garbage VALUES ($1) ON CONFLICT DO NOTHING`, name)
}

func (s *Store) deleteData(ctx context.Context, data blob.Store, names ...string) error {
	for _, name := range names {
		if err := data.Delete(ctx, name); err != nil {
			return err
		}
	}
	return s.writeToFree(ctx, func(t *tx) error {
		for _, name := range names {
			t.exec(`DELETE FROM garbage WHERE name = $1`, name)
		}
		return nil
	})
}
