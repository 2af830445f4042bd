//go:build cuda

package cuda

import (
	"math/rand/v2"
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

const (
	// beyondCache is more than any GPU's L2 cache holds. A model's weights and keys are never in there, so neither may a trial's be.
	beyondCache = 128 << 20
	// ragged is taken from a size to leave partial tiles.
	ragged = 3
	// typicalContext is the positions that a decoding row attends to in a trial.
	typicalContext = 1024
)

var trials = map[tuning.Candidate]func(*trial) error{
	tuning.CuBLASLt:       (*trial).products,
	tuning.WgmmaProduct:   (*trial).products,
	tuning.WgmmaAttention: (*trial).prefills,
	tuning.SharedPrefix:   (*trial).sharedPrefix,
	tuning.HalfBatches:    (*trial).halfBatches,
}

// sizes calls visit with each class of an op that sizes up to most fall in, and the largest such size in it.
func sizes(op tuning.Op, most int, visit func(class, size int)) {
	for _, class := range tuning.Sizes[op] {
		if class <= op.Class(most) {
			visit(class, min(class, most))
		}
	}
}

// random fills a tensor with numbers of about size 1. If coarse, they are few enough that FP8 holds them, once it has scaled them.
func (t *trial) random(dst device.Tensor, coarse bool) device.Tensor {
	const step = 8
	rng, values := rand.New(rand.NewPCG(uint64(dst.Rows), uint64(dst.Cols))), make([]float32, (dst.Rows+1)*step+dst.Cols)
	for i := range values {
		if values[i] = float32(rng.NormFloat64()); coarse {
			values[i] = float32(rng.IntN(15)-7) / 4
		}
	}
	vector := make([]byte, len(values)*dst.Type.Size())
	device.Narrow(vector, values, dst.Type)
	t.copyOverlapping(dst, device.HostTensor(device.Shape{Type: dst.Type, Rows: dst.Rows, Cols: dst.Cols, Stride: step}, vector))
	return dst
}

// load makes a weight of noise, or nil if the device has failed.
func (t *trial) load(s device.LinearShape, first int) (w device.Weight) {
	var err error
	input := t.Ranks[0].Input
	if s.Experts == 0 {
		w, err = t.Load(s.Noise(input, first))
	} else {
		experts := make([]device.Linear, s.Experts)
		for e := range experts {
			experts[e] = s.Noise(input, first+e*s.Lines())
		}
		w, err = t.LoadExperts(experts)
	}
	t.fail(err)
	return w
}

func (t *trial) products() error {
	var tried []device.LinearShape
	for _, rank := range t.Ranks {
		for _, s := range rank.Linears {
			s.Count = 0
			if slices.Contains(tried, s) || s.Outputs == 0 || s.Inputs == 0 || s.Format.Type == device.F32 {
				continue
			}
			tried = append(tried, s)
			if err := t.temporarily(func() error { t.product(s); t.ReleaseGraphs(); return nil }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *trial) product(s device.LinearShape) {
	input, most, variants := t.Ranks[0].Input, t.MaxRows, 1
	result := t.SumType(input)
	switch {
	case s.HeadRows > 0:
		result, most = device.F32, s.HeadRows
	case s.Activation != device.Identity:
		result = input
	}
	if t.Candidate == tuning.CuBLASLt {
		variants = ltVariants
	}
	var router device.Router
	if s.Experts > 0 {
		var err error
		router, err = t.NewRouter(device.RouterSpec{Experts: s.Among, Held: s.Experts, Chosen: s.Chosen, MaxRows: most})
		t.fail(err)
	}
	var copies []device.Weight
	// A small weight's product is all latency, wherever it lies.
	bytes := s.Format.Bytes(s.Lines(), s.Inputs) * max(s.Experts, 1)
	for len(copies) < 2 && bytes < beyondCache || len(copies) == 0 || bytes >= 1<<20 && len(copies)*bytes < beyondCache {
		copies = append(copies, t.load(s, len(copies)))
	}
	if t.err != nil {
		return
	}

	// Gated experts read each row several times, and those after them have a row for each slot.
	each, inputsEach := max(s.Chosen, 1), 1
	if !s.Activation.Gated() {
		inputsEach = each
	}
	x := t.random(t.alloc(device.Padded(input, most*inputsEach, s.Inputs)), s.Format.Quantized())
	logits := t.random(t.alloc(device.Padded(device.F32, most, s.Among)), false)
	jobOf := func(rows int) job {
		dst, x := t.guarded(result, rows*each, s.Outputs), x.RowRange(0, rows*inputsEach)
		return job{result: dst, calls: len(copies), stage: func() {
			// One row that decodes has the ops recorded, whatever their own rows.
			t.Stage(t.batchOf(1, 1, 1, 0))
			if router != nil {
				t.Route(router, logits.RowRange(0, rows), device.PerExpert{})
			}
		}, ops: func(int, int) {
			for _, w := range copies {
				if router != nil {
					t.MatMulExperts(dst, x, w, router)
				} else {
					t.MatMul(dst, x, w)
				}
			}
		}}
	}
	sizes(tuning.Product, most, func(class, rows int) {
		t.fail(t.temporarily(func() error {
			t.compare(copies[0].(*weight).shape(class, result), variants, jobOf(rows), jobOf(max(rows-ragged, 1)))
			t.ReleaseGraphs()
			return nil
		}))
	})
}

// batchOf has the last so many rows of sequences of one length, whose first pages are the same up to shared positions.
func (t *trial) batchOf(sequences, rows, length, shared int) *device.Batch {
	b, each := &device.Batch{Tokens: make([]int32, sequences*rows)}, intmath.CeilDiv(length, kernels.Page)
	for i := range sequences {
		pages := make([]int32, each)
		for n := range pages {
			if pages[n] = int32(n * sequences); n >= shared/kernels.Page {
				pages[n] += int32(i)
			}
		}
		b.Spans = append(b.Spans, device.Span{Row: i * rows, Count: rows, Position: length - rows, Pages: device.PageTable{pages}})
		b.Draws = append(b.Draws, device.Draw{Row: (i+1)*rows - 1})
	}
	return b
}

// cacheOf is one layer of a cache, full of noise, for such a batch. It is nil if the device has failed.
func (t *trial) cacheOf(spec device.CacheSpec, sequences, length int) *cache {
	spec.Group, spec.Layers, spec.Window, spec.Scales, spec.Input = 0, 1, 0, nil, t.Ranks[0].Input
	kv, err := t.NewCache(spec, sequences*intmath.CeilDiv(length, kernels.Page))
	if t.fail(err); err != nil {
		return nil
	}
	c := kv.(*cache)
	width := c.kvHeads * kernels.Page * spec.Heads.Dim
	t.random(device.Tensor{Shape: device.Dense(c.data.Type, c.data.Cols/width, width), Mem: c.data.Mem}, false)
	return c
}

// attention is the job of one layer's attention.
func (t *trial) attention(c *cache, b *device.Batch) job {
	heads, input := c.spec.Heads, t.Ranks[0].Input
	rows := len(b.Tokens) + rowAlign + len(b.Tokens)/8 // and any padding
	qkv := t.random(t.alloc(device.Padded(t.SumType(input), rows, heads.QKVCols())), false)
	dst := t.guarded(input, rows, heads.Count*heads.Dim)
	return job{result: dst, calls: 1, stage: func() { t.Stage(b) }, ops: func(rows, _ int) {
		t.Attention(dst.RowRange(0, rows), qkv.RowRange(0, rows), c, 0, device.Scoring{})
	}}
}

func (t *trial) prefills() error {
	i := slices.IndexFunc(t.Ranks[0].Caches, func(c device.CacheSpec) bool { return c.Heads.Dim == kernels.WgmmaDim })
	if i < 0 {
		return nil
	}
	sizes(tuning.Prefill, t.MaxContext, func(class, length int) {
		t.fail(t.temporarily(func() error {
			length = max(length-ragged, 2)
			rows := min(length, t.MaxRows)
			sequences := min(t.MaxRows/rows, t.MaxDraws)
			if c := t.cacheOf(t.Ranks[0].Caches[i], sequences, length); c != nil {
				t.compare(prefillShape(c.data.Type, class), 1, t.attention(c, t.batchOf(sequences, rows, length, 0)))
			}
			return nil
		}))
	})
	return t.err
}

func (t *trial) sharedPrefix() error {
	spec, class := t.Ranks[0].Caches[0], tuning.Decode.Class(0)
	rows, length := min(class-ragged, t.MaxDraws), min(2*typicalContext, t.MaxContext)
	if spec.Window > 0 || spec.IndexDim > 0 {
		return nil
	}
	if c := t.cacheOf(spec, rows, length); c != nil {
		t.compare(tuning.Shape{Op: tuning.Decode, Size: class}, 1, t.attention(c, t.batchOf(rows, 1, length, length*7/8)))
	}
	return t.err
}

// halfBatches tries layers with the model's attention and its widest gated MLP. Experts and collectives would join the lanes.
func (t *trial) halfBatches() error {
	const layers = 4
	var up device.LinearShape
	for _, s := range t.Ranks[0].Linears {
		if s.Experts > 0 || len(t.Ranks) > 1 {
			return nil
		}
		if s.Activation.Gated() && s.Outputs > up.Outputs {
			up = s
		}
	}
	most, length := min(t.MaxDraws, tuning.Pass.Class(t.MaxDraws)), min(typicalContext, t.MaxContext)
	c := t.cacheOf(t.Ranks[0].Caches[0], most, length)
	if up.Outputs == 0 || c == nil {
		return t.err
	}
	input, hidden, heads := t.Ranks[0].Input, up.Inputs, c.spec.Heads
	plain := func(outputs, inputs int) device.Weight {
		return t.load(device.LinearShape{Format: up.Format, Outputs: outputs, Inputs: inputs}, 0)
	}
	toQKV, toOut, toUp, toDown := plain(heads.QKVCols(), hidden), plain(hidden, heads.Count*heads.Dim), t.load(up, 0), plain(hidden, up.Outputs)
	if t.err != nil {
		return t.err
	}
	toUp.(*weight).reader = toDown
	buffer := func(dtype device.DType, cols int) device.Tensor {
		return t.alloc(device.Padded(dtype, t.mostSpans(), cols))
	}
	x, gain := t.random(buffer(device.F32, hidden), false), t.random(t.alloc(device.Padded(device.F32, 1, hidden)), false)
	normed, qkv, attended := buffer(input, hidden), buffer(t.SumType(input), heads.QKVCols()), buffer(input, heads.Count*heads.Dim)
	gated, delta := buffer(input, up.Outputs), buffer(t.SumType(input), hidden)
	if t.err != nil {
		return t.err
	}

	sizes(tuning.Pass, most, func(class, size int) {
		// Each layer starts from the same rows, so that roundings do not add up. Even so, FP8 turns the last bits
		// in which the halves differ into large ones. A race would show as far larger ones still.
		dst, batch := t.guarded(delta.Type, size, hidden), t.batchOf(size, 1, length, 0)
		j := job{result: dst, calls: layers, leeway: 8, stage: func() { t.Stage(batch) }}
		j.ops = func(rows, _ int) {
			at := func(buffer device.Tensor) device.Tensor { return buffer.RowRange(0, rows) }
			for range layers {
				t.AddNorm(at(normed), at(x), device.Tensor{}, device.Norm{Gain: gain, Eps: 1, Reader: toQKV})
				t.MatMul(at(qkv), at(normed), toQKV)
				t.RoPE(at(qkv), c, 0, device.HeadNorm{}, nil)
				t.Attention(at(attended), at(qkv), c, 0, device.Scoring{})
				t.MatMul(at(delta), at(attended), toOut)
				t.AddNorm(at(normed), at(delta), device.Tensor{}, device.Norm{Gain: gain, Eps: 1e-6, Reader: toUp})
				t.MatMul(at(gated), at(normed), toUp)
				t.MatMul(at(delta), at(gated), toDown)
			}
			t.Copy(dst, delta.RowRange(0, size))
		}
		t.compare(tuning.Shape{Op: tuning.Pass, Size: class}, 3, j)
	})
	return t.err
}
