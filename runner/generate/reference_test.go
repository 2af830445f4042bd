package generate_test

import (
	"fmt"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

func TestMatchesTransformers(t *testing.T) {
	for _, name := range fixture.Models {
		ref := fixture.Of(t, name)
		jobs := map[string]*job{
			"summed over 3 ranks": {ranks: 3, cpu: cpu.Options{Float32: true}, limits: generate.Limits{ReduceProjections: true}},
			"auto":                {ranks: 2},
		}
		for _, kernels := range cpu.Kernels() {
			jobs[kernels] = &job{cpu: cpu.Options{Float32: true, Kernels: kernels}}
		}
		for variant, j := range jobs {
			t.Run(name+"/"+variant, func(t *testing.T) {
				j.dir = fixture.Dir(name)
				match := ref.MatchFloat32
				if variant == "auto" && name == "llama-bf16" {
					match = ref.MatchBF16
				}
				accuracy, err := match(j.run(t, greedyBodies(ref)))
				fixture.Must(t, err)
				t.Logf("%+v", accuracy)
			})
		}
	}
}

// faulty is a device with one mistake in its attention.
type faulty struct {
	device.Device
	spec   func(*device.CacheSpec)
	rotary func(*device.RotarySpec)
	batch  func(*device.Batch)
	saved  *device.Batch
}

func (f *faulty) NewCache(spec device.CacheSpec, pages int) (device.Cache, error) {
	if f.spec != nil {
		f.spec(&spec)
	}
	return f.Device.NewCache(spec, pages)
}

func (f *faulty) NewRotary(spec device.RotarySpec) (device.Rotary, error) {
	if f.rotary != nil {
		f.rotary(&spec)
	}
	return f.Device.NewRotary(spec)
}

func (f *faulty) Stage(b *device.Batch) {
	f.saved = b
	f.Device.Stage(b)
}

func (f *faulty) Attention(dst, qkv device.Tensor, c device.Cache, layer int, s device.Scoring) {
	if f.batch != nil {
		wrong := *f.saved
		wrong.Spans = slices.Clone(wrong.Spans)
		f.batch(&wrong)
		f.Device.Stage(&wrong)
		defer f.Device.Stage(f.saved)
	}
	f.Device.Attention(dst, qkv, c, layer, s)
}

func TestReferenceCatchesMistakes(t *testing.T) {
	for name, fault := range map[string]faulty{
		"RoPE": {rotary: func(s *device.RotarySpec) {
			s.InvFreq = slices.Clone(s.InvFreq)
			s.InvFreq[1] *= 1.05
		}},
		"mask": {batch: func(b *device.Batch) {
			for i := range b.Spans {
				b.Spans[i].Position = max(b.Spans[i].Position-1, 0)
			}
		}},
		"head mapping": {spec: func(s *device.CacheSpec) { s.Heads.Group++ }},
	} {
		t.Run(name, func(t *testing.T) {
			ref := fixture.Of(t, "llama-bf16")
			j := &job{dir: fixture.Dir("llama-bf16"), cpu: cpu.Options{Float32: true}, wrap: func(d device.Device) device.Device {
				fault.Device = d
				return &fault
			}}
			if _, err := ref.MatchFloat32(j.run(t, greedyBodies(ref))); err == nil {
				t.Fatal("the answers still match the reference")
			}
		})
	}
}

// mixedBodies samples in several ways, and repeats each prompt so that the prefix cache serves some.
func mixedBodies(ref fixture.Reference) bodies {
	requests := greedyBodies(ref)
	for i, c := range ref.Cases {
		requests[c.Name+" top-p"] = c.Body(map[string]any{"temperature": 0.9, "top_p": 0.8, "max_tokens": 40 + i, "ignore_eos": false})
		requests[c.Name+" top-k"] = c.Body(map[string]any{"temperature": 1.3, "top_k": 20, "seed": i, "max_tokens": 70, "stop": "th"})
	}
	for _, c := range ref.Cases[:2] {
		requests[c.Name+" penalties"] = c.Body(map[string]any{
			"temperature": 1, "n": 2, "min_p": 0.02, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "stop": "e", "min_tokens": 9, "echo": c.Messages == nil,
		})
		requests[c.Name+" schema"] = c.Body(map[string]any{"temperature": 1, "ignore_eos": false, "response_format": format(personSchema)})
	}
	return requests
}

func TestSameAnswerAtAnySplit(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	for _, name := range fixture.Models {
		requests := mixedBodies(fixture.Of(t, name))
		for _, float32 := range []bool{false, true} {
			base := job{dir: fixture.Dir(name), cpu: cpu.Options{Float32: float32}}
			first := base
			want := first.run(t, requests)
			if len(want) != len(requests) || first.runners[0].Stats().CachedTokens == 0 {
				t.Fatalf("%d of %d succeeded, with %+v", len(want), len(requests), first.runners[0].Stats())
			}
			for variant, change := range map[string]func(*job){
				"2 ranks":            func(j *job) { j.ranks = 2 },
				"3 ranks, 7 tokens":  func(j *job) { j.ranks, j.limits.MaxBatchedTokens = 3, 7 },
				"4 ranks":            func(j *job) { j.ranks = 4 },
				"3 threads":          func(j *job) { j.cpu.Threads = 3 },
				"alone":              func(j *job) { j.limits.MaxSeqs = 1 },
				"2 ranks, preempted": func(j *job) { j.ranks, j.wrap, j.limits.KVBytes = 2, oneBytePages, 10 },
			} {
				t.Run(fmt.Sprintf("%s/float32=%v/%s", name, float32, variant), func(t *testing.T) {
					j := base
					change(&j)
					got := j.run(t, requests)
					for id := range requests {
						if got[id].Choices != want[id].Choices {
							t.Fatalf("%s: got %s (%v)\nwant %s", id, got[id].Choices, j.results[id].Failure, want[id].Choices)
						}
					}
					if j.wrap != nil && j.runners[0].Stats().Preemptions == 0 {
						t.Fatal("nothing was preempted")
					}
				})
			}
		}
	}
}

// oneBytePages lets KVBytes count pages.
func oneBytePages(d device.Device) device.Device { return pageCounter{d} }

type pageCounter struct{ device.Device }

func (pageCounter) PageBytes(device.CacheSpec) int { return 1 }
