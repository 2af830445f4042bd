package model

import (
	"cmp"

	"lockstep/device"
	"lockstep/model/checkpoint"
	"lockstep/model/quant"
)

// Stored is a checkpoint that a dry run of the builder has checked and measured.
type Stored struct {
	Config
	ckpt   *checkpoint.Checkpoint
	quants *quant.Finder
	found  inventory

	rowBytes, drawBytes int // of buffers, for each row and each draw of the largest batch
	stateWidth          int // the floats in a slot of recurrent state, of all ranks together
}

// Find checks the presence and shape of every tensor that a Decoder needs, and reads none: headers are enough.
func Find(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	if err := c.CheckHead(); err != nil {
		return nil, err
	}
	return dryRun(c, ckpt, (*builder).decoder)
}

// FindEmbedder is Find for an Embedder, which needs no head.
func FindEmbedder(c Config, ckpt *checkpoint.Checkpoint) (*Stored, error) {
	return dryRun(c, ckpt, (*builder).embedder)
}

// dryRun builds for one row and again for one draw. Buffers grow in proportion to each.
func dryRun[Model any](c Config, ckpt *checkpoint.Checkpoint, build func(*builder) Model) (*Stored, error) {
	if err := c.checkPrecision(); err != nil {
		return nil, err
	}
	s := &Stored{Config: c, ckpt: ckpt, quants: quant.NewFinder(c.Quantization, ckpt)}
	row := dryBuilder(s, Options{MaxRows: 1})
	build(row)
	if row.err != nil {
		return nil, row.err
	}
	if err := row.checkUnread(); err != nil {
		return nil, err
	}
	draw := dryBuilder(s, Options{MaxDraws: 1, LogitRows: 1})
	build(draw)
	s.found, s.rowBytes, s.drawBytes = row.found, row.bufferBytes, draw.bufferBytes
	s.stateWidth = row.stateWidth
	s.found.dtype = cmp.Or(s.found.dtype, s.found.tableType)
	return s, nil
}

// WeightType is the type of all matrices that are stored dense, or F32 if they differ.
// If there are none, it is that of the norms.
func (s *Stored) WeightType() device.DType { return s.found.dtype }

// Bytes is about the memory that the whole model's weights take on a device.
func (s *Stored) Bytes(d device.Device) int { return s.found.bytes(d.WeightType(s.found.dtype)) }

// HostBytes is the memory that the weights take at their stored width, or with the dense ones widened to float32.
func (s *Stored) HostBytes(widened bool) int {
	if widened {
		return s.found.bytes(device.F32)
	}
	return s.found.bytes(s.found.dtype)
}

// TableBytes is the memory of the weights that stay on the host, even beside a GPU. Bytes and HostBytes leave it out. Most models have none.
func (s *Stored) TableBytes() int { return s.found.tables }

// ShardBytes is what each of that many ranks holds of the weights, in the memory that it computes in. widened is as for HostBytes.
func (s *Stored) ShardBytes(ranks int, widened, onGPU bool) int {
	if onGPU {
		return s.HostBytes(widened) / ranks
	}
	return (s.HostBytes(widened) + s.TableBytes()) / ranks
}

// StateBytes is the memory of one sequence's recurrent state in a Decoder, which its ranks share. Most models have none.
func (s *Stored) StateBytes() int { return s.stateWidth * device.F32.Size() }

// BufferBytes is a generous estimate of what a rank needs beside its weights and a Decoder's KV cache.
// draws is a Decoder's Options.LogitRows, or an Embedder's sequences. It takes every buffer to be
// float32 and unsharded, which leaves room for the scratch of a device with 16-bit inputs.
func (s *Stored) BufferBytes(rows, draws int) int { return rows*s.rowBytes + draws*s.drawBytes }
