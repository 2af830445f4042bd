package model

import (
	"cmp"
	"sync"

	"lockstep/device"
	"lockstep/model/checkpoint"
	"lockstep/model/quant"
)

// Stored is a checkpoint that a dry run of the builder has checked and measured.
type Stored struct {
	Config
	ckpt       *checkpoint.Checkpoint
	quants     *quant.Finder
	found      inventory
	stateWidth int // the floats in a slot of recurrent state, of all ranks together

	build  func(*builder)
	shards sync.Map // a Shard for each shardKey
}

// Find checks the presence and shape of every tensor that a Decoder needs, and reads none: headers are enough.
func Find(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	if err := c.CheckHead(); err != nil {
		return nil, err
	}
	return dryRun(c, ckpt, func(b *builder) { b.decoder() })
}

// FindEmbedder is Find for an Embedder, which needs no head.
func FindEmbedder(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	return dryRun(c, ckpt, func(b *builder) { b.embedder() })
}

func dryRun(c Config, ckpt *checkpoint.Checkpoint, build func(*builder)) (*Stored, error) {
	if err := c.checkPrecision(); err != nil {
		return nil, err
	}
	s := &Stored{Config: c, ckpt: ckpt, quants: quant.NewFinder(c.Quantization, ckpt), build: build}
	b := dryBuilder(s, Options{})
	build(b)
	if b.err != nil {
		return nil, b.err
	}
	if err := b.checkUnread(); err != nil {
		return nil, err
	}
	s.found, s.stateWidth = b.found, b.stateWidth
	s.found.dtype = cmp.Or(s.found.dtype, s.found.tableType)
	return s, nil
}

// WeightType is the type of all matrices that are stored dense, or F32 if they differ.
// If there are none, it is that of the norms.
func (s *Stored) WeightType() device.DType { return s.found.dtype }

// Bytes is the memory that all the weights take at their stored width.
func (s *Stored) Bytes() int { return s.found.bytes(s.found.dtype) + s.found.tables }

// TableBytes is the part of Bytes that stays in the host's memory, even beside a GPU. Most models have none.
func (s *Stored) TableBytes() int { return s.found.tables }

// StateBytes is the memory of one sequence's recurrent state in a Decoder, which its ranks share. Most models have none.
func (s *Stored) StateBytes() int { return s.stateWidth * device.F32.Size() }

// Shard estimates the memory of a rank, apart from a Decoder's KV cache and recurrent state.
type Shard struct {
	Weights int
	Tables  int // see TableBytes; Weights leaves them out
	// Buffers takes each to be float32, which leaves room for the scratch of a device with 16-bit inputs.
	Buffers int
}

// Bytes is what the rank needs of the memory that it computes in.
func (s Shard) Bytes(onGPU bool) int {
	if onGPU {
		return s.Weights + s.Buffers
	}
	return s.Weights + s.Tables + s.Buffers
}

type shardKey struct {
	Options
	ranks   int
	widened bool
}

// Shard is that of the first of so many ranks, which has the most where shares are uneven. widened has the dense weights in float32.
func (s *Stored) Shard(ranks int, o Options, widened bool) Shard {
	key := shardKey{o, ranks, widened}
	if known, ok := s.shards.Load(key); ok {
		return known.(Shard)
	}
	b := dryBuilder(s, o)
	b.ranks = ranks
	s.build(b)
	weightType := s.found.dtype
	if widened {
		weightType = device.F32
	}
	b.held.floats = b.found.floats // which are few, and mostly on every rank
	shard := Shard{Weights: b.held.bytes(weightType), Tables: b.held.tables, Buffers: b.bufferBytes}
	s.shards.Store(key, shard)
	return shard
}
