package generate_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

type bodies = map[string]map[string]any

// job runs requests through the real rank loop, with a goroutine for each rank.
type job struct {
	dir     string
	ranks   int
	options generate.Options
	cpu     cpu.Options
	limits  generate.Limits
	wrap    func(device.Device) device.Device
	stream  bool

	pending []runner.Subtask
	results map[string]runner.Result
	chunks  map[string][][]byte
	runners []*generate.Runner
}

func (j *job) Fetch(_ context.Context, limit int) ([]runner.Subtask, error) {
	if len(j.pending) == 0 {
		return nil, io.EOF
	}
	next := j.pending[:min(limit, len(j.pending))]
	j.pending = j.pending[len(next):]
	return next, nil
}

func (j *job) Report(results []runner.Result) error {
	for _, r := range results {
		j.results[r.ID] = r
	}
	return nil
}

func (j *job) Partial(id string, _ int, data []byte) { j.chunks[id] = append(j.chunks[id], data) }

func (j *job) try(ctx context.Context, requests bodies) error {
	j.ranks = max(j.ranks, 1)
	j.cpu.Crowded = j.ranks > 1
	j.results, j.chunks, j.runners = map[string]runner.Result{}, map[string][][]byte{}, make([]*generate.Runner, j.ranks)
	for _, id := range slices.Sorted(maps.Keys(requests)) {
		j.pending = append(j.pending, runner.Subtask{ID: id, Payload: fixture.Line(id, requests[id]), Stream: j.stream})
	}
	name := rand.Text()
	var ranks errgroup.Group
	for r := range j.ranks {
		ranks.Go(func() error { return j.rank(ctx, collective.Config{Job: name, Rank: r, Size: j.ranks}) })
	}
	return ranks.Wait()
}

func (j *job) rank(ctx context.Context, c collective.Config) error {
	g, err := collective.Join(ctx, c)
	if err != nil {
		return err
	}
	defer g.Close()
	m, err := generate.OpenModel(j.dir, j.options, j.ranks)
	if err != nil {
		return err
	}
	defer m.Close()
	var d device.Device
	if d, err = cpu.New(j.cpu); err != nil {
		return err
	}
	defer d.Close()
	if j.wrap != nil {
		d = j.wrap(d)
	}
	if j.runners[c.Rank], err = generate.New(m, d, g, j.limits); err != nil {
		g.Abort(err)
		return err
	}
	return rank.Run(ctx, g, j.runners[c.Rank], j)
}

// run returns the answers of the requests that succeeded.
func (j *job) run(t *testing.T, requests bodies) map[string]fixture.Answer {
	t.Helper()
	fixture.Must(t, j.try(t.Context(), requests))
	answers := map[string]fixture.Answer{}
	for id := range requests {
		if r, ok := j.results[id]; !ok {
			t.Fatalf("%s has no result", id)
		} else if r.Failure == nil {
			answers[id] = fixture.ReadAnswer(t, r.Output)
		}
	}
	return answers
}

func greedyBodies(ref fixture.Reference) bodies {
	requests := bodies{}
	for _, c := range ref.Cases {
		requests[c.Name] = c.Body(nil)
	}
	return requests
}

// response is the parts of a response or a chunk that tests of several choices look at.
type response struct {
	ID, Object string
	Choices    []choice
	Usage      *struct {
		Prompt     int `json:"prompt_tokens"`
		Completion int `json:"completion_tokens"`
		Details    struct {
			Cached int `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
}

type choice struct {
	Index          int
	Text           string
	Message, Delta struct{ Role, Content string }
	FinishReason   string  `json:"finish_reason"`
	StopReason     any     `json:"stop_reason"`
	TokenIDs       []int32 `json:"token_ids"`
	Logprobs       struct {
		Tokens  []string
		Values  []*float64           `json:"token_logprobs"`
		Top     []map[string]float64 `json:"top_logprobs"`
		Offsets []int                `json:"text_offset"`
		Content []json.RawMessage
	}
}

func (j *job) response(t *testing.T, id string) (r response) {
	t.Helper()
	if f := j.results[id].Failure; f != nil {
		t.Fatalf("%s: %v", id, f)
	}
	fixture.Must(t, json.Unmarshal(j.results[id].Output, &r))
	return r
}

// with returns a copy of a body, with some parameters replaced.
func with(body, changes map[string]any) map[string]any {
	body = maps.Clone(body)
	maps.Copy(body, changes)
	return body
}
