package model

import (
	"cmp"
	"slices"
	"strconv"

	"lockstep/device"
	"lockstep/model/checkpoint"
)

const headModule = "lm_head"

// Find checks the presence and shape of every tensor that a Decoder needs, and reads none.
func Find(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	if err := c.CheckHead(); err != nil {
		return nil, err
	}
	f := findTrunk(c, ckpt)
	if f.head = f.embedding; !c.TiedHead || ckpt.Has(headModule+".weight") {
		f.head = linear{matrix: f.matrix(headModule+".weight", c.Vocab, c.Hidden)}
	}
	return f.Stored, cmp.Or(f.err, f.checkUnread())
}

// FindEmbedder is Find for an Embedder, which needs no head.
func FindEmbedder(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	f := findTrunk(c, ckpt)
	return f.Stored, cmp.Or(f.err, f.checkUnread())
}

// finder keeps the first error, after which it gives zero Tensors.
type finder struct {
	*Stored
	family family
	used   map[string]bool
	root   string // the layout's prefix, or empty if the bare model was saved
	err    error
}

func findTrunk(c Config, ckpt *checkpoint.Checkpoint) *finder {
	family := families()[c.Type]
	names := family.layout
	f := &finder{Stored: &Stored{Config: c, ckpt: ckpt, layout: names}, family: family, used: map[string]bool{}}
	root := names.prefix
	if ckpt.Has(names.embedding + ".weight") {
		root = ""
	}
	f.root = root

	embedding := root + names.embedding + ".weight"
	if c.TiedHead && !ckpt.Has(embedding) && ckpt.Has(headModule+".weight") {
		embedding = headModule + ".weight" // safetensors' save_model keeps the first name of a shared tensor
	}
	f.embedding.matrix = f.matrix(embedding, c.Vocab, c.Hidden)
	if names.positions != "" {
		f.positions = f.table(root+names.positions+".weight", c.FirstPosition+c.Context, c.Hidden)
	}
	if names.tokenTypes != "" {
		f.tokenTypes = f.table(root+names.tokenTypes+".weight", c.TokenTypes, c.Hidden)
	}
	for i := 0; i < c.Layers && f.err == nil; i++ {
		in := root + names.layers + strconv.Itoa(i) + "."
		f.norms = append(f.norms, f.norm(in+names.attentionNorm), f.norm(in+names.mlpNorm))
		f.layers = append(f.layers, f.layer(in, c.Experts.in(i)))
	}
	if outer := f.norm(root + names.outerNorm); names.encoder {
		f.norms = slices.Insert(f.norms, 0, outer)
	} else {
		f.norms = append(f.norms, outer)
	}
	return f
}

func (f *finder) layer(in string, sparse bool) (l storedLayer) {
	names, q, kv := &f.layout, f.Heads*f.HeadDim, f.KVHeads*f.HeadDim
	if !names.conv1D {
		l.q = f.linear(in+names.q, q, f.Hidden, f.QKVBias)
		l.k = f.linear(in+names.k, kv, f.Hidden, f.QKVBias)
		l.v = f.linear(in+names.v, kv, f.Hidden, f.QKVBias)
	} else if all := f.linear(in+names.q, q+2*kv, f.Hidden, f.QKVBias); f.err == nil {
		l.q, l.k, l.v = all.outputs(0, q), all.outputs(q, q+kv), all.outputs(q+kv, q+2*kv)
	}
	l.out = f.linear(in+names.out, f.Hidden, q, f.OutBias)
	if f.family.headNorms {
		l.queryGain = f.table(in+"self_attn.q_norm.weight", 1, f.HeadDim)
		l.keyGain = f.table(in+"self_attn.k_norm.weight", 1, f.HeadDim)
	}
	if sparse {
		l.router, l.mlps = f.experts(in)
	} else {
		l.mlps = []storedMLP{f.mlp(in, names.gate, names.up, names.down, f.Intermediate)}
	}
	return l
}

func (f *finder) mlp(in, gate, up, down string, width int) (m storedMLP) {
	if gate != "" {
		m.up = append(m.up, f.linear(in+gate, width, f.Hidden, f.MLPBias))
	}
	m.up = append(m.up, f.linear(in+up, width, f.Hidden, f.MLPBias))
	m.down = f.linear(in+down, f.Hidden, width, f.MLPBias)
	return m
}

// experts finds them one by one, or fused into two tensors as Transformers 5 holds them.
func (f *finder) experts(in string) (router linear, mlps []storedMLP) {
	names, count, width := f.family.experts, f.Experts.Count, f.Experts.Intermediate
	block := in + names.block
	if f.ckpt.Has(in + "mlp.gate.weight") {
		block = in + "mlp."
	}
	router = f.linear(block+"gate", count, f.Hidden, false)
	if !f.ckpt.Has(block + "experts.gate_up_proj") {
		for e := range count {
			mlps = append(mlps, f.mlp(block+"experts."+strconv.Itoa(e)+".", names.gate, names.up, names.down, width))
		}
		return router, mlps
	}
	up := linear{matrix: f.matrix(block+"experts.gate_up_proj", count, 2*width, f.Hidden)}
	down := linear{matrix: f.matrix(block+"experts.down_proj", count, f.Hidden, width)}
	for e := 0; e < count && f.err == nil; e++ {
		mlps = append(mlps, storedMLP{
			up:   []linear{up.outputs(2*e*width, (2*e+1)*width), up.outputs((2*e+1)*width, (2*e+2)*width)},
			down: down.outputs(e*f.Hidden, (e+1)*f.Hidden),
		})
	}
	return router, mlps
}

func (f *finder) linear(module string, outputs, inputs int, bias bool) (l linear) {
	if l.transposed = f.layout.conv1D; l.transposed {
		l.matrix = f.matrix(module+".weight", inputs, outputs)
	} else {
		l.matrix = f.matrix(module+".weight", outputs, inputs)
	}
	if bias {
		l.bias = f.table(module+".bias", 1, outputs)
	}
	return l
}

func (f *finder) norm(module string) (n storedNorm) {
	gain, bias := ".weight", ".bias"
	if f.ckpt.Has(module + ".gamma") { // as converted from TensorFlow
		gain, bias = ".gamma", ".beta"
	}
	if n.gain = f.table(module+gain, 1, f.Hidden); f.layout.classic {
		n.bias = f.table(module+bias, 1, f.Hidden)
	}
	return n
}

// matrix finds a tensor that a device loads as a Weight.
func (f *finder) matrix(name string, shape ...int) device.Tensor {
	t := f.tensor(name, shape...)
	f.weights += t.Rows * t.Cols
	if f.dtype = cmp.Or(f.dtype, t.Type); t.Type != f.dtype {
		f.dtype = device.F32
	}
	return t
}

// table finds a tensor that a device keeps in float32.
func (f *finder) table(name string, rows, cols int) device.Tensor {
	t := f.tensor(name, rows, cols)
	f.floats += t.Rows * t.Cols
	return t
}

func (f *finder) tensor(name string, shape ...int) (t device.Tensor) {
	if f.err == nil {
		f.used[name] = true
		t, f.err = f.ckpt.Matrix(name, shape...)
	}
	return t
}
