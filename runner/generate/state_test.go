package generate_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

func recurrent(t *testing.T) string { return ofFamily(t, "qwen3-5") }

// eachRecurrent adds Qwen4, which also has state for its n-grams, and keeps running sums in the pages of its index.
func eachRecurrent(t *testing.T, test func(t *testing.T, dir string)) {
	for _, name := range []string{"qwen3-5", "qwen4-moe"} {
		t.Run(name, func(t *testing.T) { test(t, ofFamily(t, name)) })
	}
}

// ofFamily copies a family's checkpoint, and lends it a tokenizer. Its vocabulary has digits, and no lower-case letters.
func ofFamily(t *testing.T, name string) string {
	dir := fixture.Copy(t, "families/"+name, "config.json", nil)
	fixture.Must(t, os.Symlink(filepath.Join(fixture.Dir(tiny), "tokenizer.json"), filepath.Join(dir, "tokenizer.json")))
	const template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(template), 0o600))
	return dir
}

// slotBytes is the memory of one recurrent state of the model in dir, on one rank.
func slotBytes(t *testing.T, dir string) int {
	m, err := generate.OpenModel(dir, generate.Options{}, 1)
	fixture.Must(t, err)
	defer m.Close()
	return m.Folder.Stored.StateBytes()
}

// cheapPages has pages of one byte, so that KVBytes counts slots.
type cheapPages struct{ device.Device }

func (cheapPages) PageBytes(device.CacheSpec) int { return 1 }

func TestRecurrentStateGivesTheSameAnswerAtAnySplit(t *testing.T) {
	eachRecurrent(t, sameAnswerAtAnySplit)
}

func sameAnswerAtAnySplit(t *testing.T, dir string) {
	stem := randomPrompt(0, 70)
	requests := bodies{}
	for i := range 8 {
		prompt := slices.Concat(stem[:70-i%2*30], randomPrompt(uint64(i+1), 1+4*i))
		body := map[string]any{"prompt": prompt, "max_tokens": 28, "n": 2, "ignore_eos": true, "logprobs": 1, "echo": i == 2}
		requests[fmt.Sprint(i)] = body
	}
	// With one slot there is no snapshot, so each sequence is computed from its start.
	slot := slotBytes(t, dir)
	cheap := func(d device.Device) device.Device { return cheapPages{d} }
	cold := job{dir: dir, wrap: cheap, limits: generate.Limits{KVBytes: slot + 100}}
	want := cold.run(t, requests)
	if r := cold.runners[0]; len(want) != len(requests) || r.StateSlots() != 1 || r.Stats().CachedTokens > 0 {
		t.Fatalf("%d answers came from %d slots, with %+v", len(want), r.StateSlots(), r.Stats())
	}

	for variant, j := range map[string]*job{
		"together":          {},
		"3 slots":           {wrap: cheap, limits: generate.Limits{KVBytes: 3*slot + 100}},
		"2 ranks, one runs": {ranks: 2, limits: generate.Limits{MaxSeqs: 1}},
		"3 ranks, 7 tokens": {ranks: 3, limits: generate.Limits{MaxBatchedTokens: 7}},
		"4 ranks":           {ranks: 4},
	} {
		t.Run(variant, func(t *testing.T) {
			j.dir = dir
			got := j.run(t, requests)
			for id := range requests {
				if j.results[id].Failure != nil || got[id].Choices != want[id].Choices {
					t.Fatalf("%s: got %s (%v)\nwant %s", id, got[id].Choices, j.results[id].Failure, want[id].Choices)
				}
			}
			if stats := j.runners[0].Stats(); stats.CachedTokens == 0 {
				t.Fatalf("the case missed a path: %+v", stats)
			}
		})
	}
}

func TestRecurrentStateSurvivesPreemptionAndAborts(t *testing.T) {
	eachRecurrent(t, survivesPreemptionAndAborts)
}

func survivesPreemptionAndAborts(t *testing.T, dir string) {
	body := func(seed uint64) map[string]any {
		return map[string]any{"prompt": randomPrompt(seed, 40), "max_tokens": 60, "n": 2, "ignore_eos": true, "logprobs": 1}
	}
	choices := func(s *stepper) string {
		s.drain()
		output, failure := s.collectors[0].Result()
		if failure != nil {
			t.Fatal(failure)
		}
		return fixture.ReadAnswer(t, output).Choices
	}
	limits := generate.Limits{MaxSeqs: 2, Overlap: true}
	calm, disturbed := newStepperOf(t, dir, limits), newStepperOf(t, dir, limits)
	calm.admit(0, 0, body(0))
	disturbed.admit(0, 0, body(0))
	const urgent = 4
	for key := uint64(1); key <= urgent; key++ {
		disturbed.steps(12)
		disturbed.admit(key, 1, body(key))
		disturbed.steps(int(key))
		disturbed.Abort(key)
	}
	if got, want := choices(disturbed), choices(calm); got != want || disturbed.Stats().Preemptions != 2*urgent {
		t.Fatalf("got %+v and %s\nwant %s", disturbed.Stats(), got, want)
	}
}

func TestASystemMessageIsComputedOnceThoughChatsComeOneByOne(t *testing.T) {
	const chats, samples, shared = 3, 2, 64 // the whole pages of the system message
	s := newStepperOf(t, recurrent(t), generate.Limits{})
	for key := range uint64(chats) {
		messages := []map[string]string{
			{"role": "system", "content": strings.Repeat("0123456", 10)},
			{"role": "user", "content": fmt.Sprint(key)},
		}
		s.admit(key, 0, map[string]any{"messages": messages, "max_tokens": 1, "n": samples})
		s.drain()
	}
	stats := s.Stats()
	own := stats.PromptTokens/chats - shared
	if want := shared + chats*samples*own; s.rows != want || stats.CachedTokens != (chats-1)*shared {
		t.Fatalf("computed %d rows with %+v, want %d", s.rows, stats, want)
	}
}

func TestMemoryForNoStateIsRefused(t *testing.T) {
	dir := recurrent(t)
	j := job{dir: dir, limits: generate.Limits{KVBytes: slotBytes(t, dir)}}
	if err := j.try(t.Context(), nil); err == nil || !strings.Contains(err.Error(), "recurrent state") {
		t.Fatalf("got %v", err)
	}
}

func TestAFootprintCountsRecurrentState(t *testing.T) {
	m, err := generate.OpenModel(recurrent(t), generate.Options{}, 1)
	fixture.Must(t, err)
	defer m.Close()
	few, many := generate.Limits{MaxSeqs: 1}.Or(generate.CPULimits), generate.Limits{MaxSeqs: 11}.Or(generate.CPULimits)
	few.LogitRows, many.LogitRows = 1, 1
	if more := m.Footprint(1, many, generate.Widened{}) - m.Footprint(1, few, generate.Widened{}); more < 10*m.Folder.Stored.StateBytes() {
		t.Errorf("10 more sequences take %d bytes, and the state of each has %d", more, m.Folder.Stored.StateBytes())
	}
}
