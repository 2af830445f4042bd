// Package modeltest runs the tiny checkpoints in testdata on any device and
// group, and holds the results to Transformers'. Only tests import it.
package modeltest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// Batches stay within these limits.
const (
	MaxRows    = 160
	MaxDraws   = 96
	MaxContext = 128
)

// Checkpoints lists the folders of the families.
func Checkpoints() []string { return list("families") }

// Quantized lists the folders of the quantised checkpoints.
func Quantized() []string { return list("quantized") }

// FP8CacheCheckpoints lists the folders whose references are for an FP8 cache, which Run then uses.
func FP8CacheCheckpoints() []string { return list("fp8-cache") }

func list(kind string) (dirs []string) {
	references, _ := filepath.Glob(fixture.Dir(filepath.Join(kind, "*", "reference.json")))
	if len(references) == 0 {
		panic("testdata/" + kind + " is missing")
	}
	for _, file := range references {
		dirs = append(dirs, filepath.Dir(file))
	}
	slices.Sort(dirs)
	return dirs
}

// Dir is the folder of one family's checkpoint.
func Dir(name string) string { return fixture.Dir(filepath.Join("families", name)) }

// Options says how to divide the work.
type Options struct {
	Split model.Split
	// Chunk is the most tokens of a sequence in one pass of a decoder. 0 is a whole prompt.
	Chunk int
	// Alone gives each sequence passes of its own.
	Alone bool
}

// Result is what a model computed for the reference's sequences, one after the other.
type Result struct {
	Logprobs, Pooled []float32
	want             reference
	// routesRounded says that a router has read sums that were rounded as Transformers' bfloat16 rounds them.
	routesRounded bool
}

// reference is reference.json.
type reference struct {
	Tokens           [][]int32
	Logprobs, Pooled measure
	FP8Cache         bool   `json:"fp8_cache"`
	Quantization     string // what the weights are quantised to as they load
}

type measure struct {
	Values    [][]float64 // for each sequence
	BF16Error float64     `json:"bf16_error"`
	// RoundedError is BF16Error with the inputs of linear layers rounded to 8 bits, if the checkpoint allows that.
	RoundedError float64 `json:"rounded_error"`
	// GridError, with an FP8 cache, is the worst mean error of several ways to round the inputs of linear layers to 16 bits.
	GridError float64 `json:"grid_error"`
}

// Run computes all that the reference in dir holds. Every rank calls it. What it allocates lives as long as d and g.
func Run(dir string, d device.Device, g collective.Group, o Options) (r Result, err error) {
	data, err := os.ReadFile(filepath.Join(dir, "reference.json"))
	if err := cmp.Or(err, json.Unmarshal(data, &r.want)); err != nil {
		return r, err
	}
	c, err := model.ReadConfig(dir)
	if err != nil {
		return r, err
	}
	c = c.Extend(len(r.want.Tokens[0]) - 1) // the shortest
	c.Precision.FP8Cache = r.want.FP8Cache
	c.Precision.Weights = map[string]device.Code{"int8": device.Int8, "fp8": device.FP8}[r.want.Quantization]
	ckpt, err := checkpoint.Open(dir)
	if err != nil {
		return r, err
	}
	defer ckpt.Close()

	if stored, err := model.FindEmbedder(c, ckpt); err == nil { // the work below reports any error
		r.routesRounded = c.Experts.Count > 0 && c.Streams.Count == 0 && d.SumType(d.InputType(stored.WeightType())) == device.BF16
	}
	w := work{o, r.want, c, ckpt, d, g}
	if r.want.Logprobs.Values != nil {
		r.Logprobs, err = w.score()
	}
	if r.want.Pooled.Values != nil && err == nil {
		r.Pooled, err = w.embed()
	}
	return r, cmp.Or(err, g.Err())
}

// MatchFloat32 holds every number to what a device gives that keeps all in float32.
func (r Result) MatchFloat32() error {
	return r.match(func(_ measure, _, worst float64) bool { return worst <= 1e-4 })
}

// Match16 holds the numbers to being, on average, no further from float32 than Transformers' own bfloat16.
// A checkpoint that has more of its numbers rounded is allowed more.
func (r Result) Match16() error {
	margin := 1.0
	if r.routesRounded {
		margin = 1.5 // either side then picks another expert now and then, and one such token can outweigh all the others
	}
	return r.match(func(m measure, mean, _ float64) bool { return mean <= margin*m.allowed() })
}

// allowed is the mean error that Match16 allows.
func (m measure) allowed() float64 {
	// Two ways to round inputs to 8 bits differ by chance, hence the margin.
	return max(m.BF16Error, m.GridError, 1.5*m.RoundedError)
}

func (r Result) match(near func(m measure, mean, worst float64) bool) error {
	compare := func(name string, got []float32, m measure) error {
		want := slices.Concat(m.Values...)
		if len(got) != len(want) {
			return fmt.Errorf("got %d %s, want %d", len(got), name, len(want))
		}
		var mean, worst float64
		for i, v := range got {
			off := math.Abs(float64(v) - want[i])
			mean, worst = mean+off/float64(len(got)), max(worst, off)
		}
		if !near(m, mean, worst) {
			return fmt.Errorf("%s are up to %.2g from Transformers', and %.2g on average; a 16-bit type may be %.2g on average", name, worst, mean, m.allowed())
		}
		return nil
	}
	return cmp.Or(compare("logprobs", r.Logprobs, r.want.Logprobs), compare("pooled states", r.Pooled, r.want.Pooled))
}

// Split is a way to share out the work, which must change no bit on a CPU or on a deterministic GPU.
type Split struct {
	Ranks int
	Options
}

// Splits are compared with one rank that takes whole prompts together.
var Splits = []Split{{2, Options{Chunk: 13}}, {3, Options{}}, {4, Options{Chunk: 40}}, {1, Options{Chunk: 1, Alone: true}}}

// SameBits reports whether two results are equal.
func (r Result) SameBits(other Result) bool {
	return slices.Equal(r.Logprobs, other.Logprobs) && slices.Equal(r.Pooled, other.Pooled)
}
