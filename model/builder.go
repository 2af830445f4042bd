package model

import (
	"strconv"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model/checkpoint"
	"lockstep/model/quant"
)

// Options sizes a model's buffers and chooses its sharding.
type Options struct {
	MaxRows, MaxDraws int // in a batch
	LogitRows         int // the most rows whose logits exist at once
	Split             Split
}

// builder is what a family and its blocks make a model with. Its methods find tensors in the
// checkpoint (tensors.go), load them (load.go) and allocate buffers (buffers.go).
//
// The same code runs in two ways. A dry run has no device and reads no weights: it checks every tensor's
// name and shape, and adds up bytes. A real run loads one rank's shard.
//
// A builder keeps its first error. After that its methods return empty values, so blocks need no checks.
type builder struct {
	Config
	Options
	family family
	ckpt   *checkpoint.Checkpoint
	quants *quant.Finder
	atLoad device.Code // what dense layers are quantised to, or 0
	root   string      // what the names of the checkpoint's modules start with, except the head's
	embeds bool        // the model is an Embedder
	err    error

	d           device.Device    // nil in a dry run
	g           collective.Group // nil in a dry run
	rank, ranks int
	input       device.DType // of every matrix multiply
	sums        device.DType // in which blocks hand on their sums

	found       inventory
	held        inventory       // the matrices and tables that this rank loads
	used        map[string]bool // the names of the tensors found
	ignored     []string        // see ignore
	bufferBytes int
	weightBytes int                  // on the device
	linears     []device.LinearShape // that this rank multiplies by
	noiseRows   int                  // made so far, in place of an assumed checkpoint's

	caches     []device.CacheSpec // one for each cache group
	stateWidth int                // the floats in a slot of recurrent state
	shared     map[any]any        // see once
	scratch    []byte             // for transposed matrices
}

// dryBuilder builds as a single rank whose activations are float32.
func dryBuilder(s *Stored, o Options) *builder {
	family := families()[s.Type]
	return &builder{
		Config: s.Config, Options: o, family: family, ckpt: s.ckpt, quants: s.quants, atLoad: s.Precision.Weights, root: family.modules.rootIn(s.quants),
		ranks: 1, input: device.F32, sums: device.F32, used: map[string]bool{}, shared: map[any]any{},
	}
}

func realBuilder(s *Stored, d device.Device, g collective.Group, o Options) *builder {
	b := dryBuilder(s, o)
	b.d, b.g = d, g
	b.rank, b.ranks = g.Rank(), g.Size()
	b.input = d.InputType(s.WeightType())
	if s.Streams.Count == 0 { // whose ops read only F32
		b.sums = d.SumType(b.input)
	}
	return b
}

// loading reports whether this is a real run that has not failed.
func (b *builder) loading() bool { return b.d != nil && b.err == nil }

// layers builds each layer in turn. in is what the names of that layer's modules start with.
func (b *builder) layers(build func(b *builder, i int, in string) layer) []layer {
	var layers []layer
	for i := range b.Layers {
		if b.loading() {
			b.err = b.g.Err() // another rank may have given up
		}
		if b.err != nil {
			break
		}
		layers = append(layers, build(b, i, b.inLayer(i)))
	}
	return layers
}

// inLayer is what the names of a layer's modules start with.
func (b *builder) inLayer(i int) string {
	return b.root + b.family.modules.layers + strconv.Itoa(i) + "."
}

// once returns what create made for the first caller with that key. Layers run one
// after the other, so blocks of one shape share their buffers this way.
func once[T any](b *builder, key any, create func() T) T {
	if _, ok := b.shared[key]; !ok {
		b.shared[key] = create()
	}
	value, _ := b.shared[key].(T) // it is nil if T is an interface and create failed
	return value
}
