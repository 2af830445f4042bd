package store

import (
	"context"
	"encoding/json"
	"maps"
	"slices"

	"lockstep/runner"
	"lockstep/service/pipeline"
)

// candidate is a subtask with what its task brought.
type candidate struct {
	id              subtaskID
	attempt         int
	queued, created moment
	listener, salt  string
	inputs, params  []byte
}

// describe returns the lease less its payload, and the outputs of the stages that it needs.
func (s *candidate) describe(ctx context.Context, q querier, p *pipeline.Pipeline, priority int) (l Lease, results [][]byte, err error) {
	stage := &p.Stages[s.id.stage()]
	l = Lease{Runner: stage.Runner, Pipeline: p.Name, Stage: stage.Name, Listener: s.listener, Queued: s.queued.time(), Subtask: runner.Subtask{
		ID: s.id.String(), Attempt: s.attempt, Priority: priority, Stream: s.listener != "", Outputs: outputs(s.id, s.salt, s.attempt, stage)}}
	if len(stage.Needs)+len(stage.Inputs) == 0 {
		return l, nil, nil
	}
	files, err := inputFiles(s.inputs)
	if err != nil {
		return l, nil, err
	}
	for name, id := range files {
		files[name] = File{ID: id}.Blob()
	}
	results = make([][]byte, len(p.Stages))
	for _, need := range stage.Needs {
		id, attempt := idOf(s.id.task(), need), 0
		if err := q.query(ctx, `SELECT attempt, output FROM subtasks WHERE id = $1`, []any{int64(id)}, into(&attempt, &results[need])); err != nil {
			return l, nil, err
		}
		maps.Copy(files, outputs(id, s.salt, attempt, &p.Stages[need]))
	}
	maps.DeleteFunc(files, func(name, _ string) bool { return !slices.Contains(stage.Inputs, name) })
	if len(files) > 0 {
		l.Inputs = files
	}
	return l, results, nil
}

// inputFiles decodes the id of each file that a task brought.
func inputFiles(text []byte) (files map[string]string, err error) {
	if files = map[string]string{}; text != nil {
		err = json.Unmarshal(text, &files)
	}
	return files, err
}

// Leases returns what a worker may still report, without the payloads.
func (s *Store) Leases(ctx context.Context, worker string) ([]Lease, error) {
	type leaseRow struct {
		candidate
		digest   int64
		priority int
	}
	rows, err := collect(ctx, s.engine, func(r row, v *leaseRow) error {
		return r.Scan((*int64)(&v.id), &v.attempt, (*int64)(&v.queued), &v.listener, &v.salt, &v.inputs, &v.digest, &v.priority)
	}, `SELECT s.id, s.attempt, s.queued, t.listener, t.salt, t.inputs, t.pipeline, t.priority FROM subtasks s
		LEFT JOIN tasks t ON t.id = s.id / 64 WHERE s.worker = $1 AND s.state = `+sqlRunning, worker)
	if err != nil {
		return nil, err
	}
	leases := make([]Lease, len(rows))
	for i, v := range rows {
		p, err := s.pipeline(ctx, s.engine, v.digest)
		if err == nil {
			leases[i], _, err = v.describe(ctx, s.engine, p, v.priority)
		}
		if err != nil {
			return nil, err
		}
	}
	return leases, nil
}
