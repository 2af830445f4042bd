package model

import "lockstep/device"

// stateAlignment is what each region of a slot starts at a multiple of, in floats: a cache line.
const stateAlignment = 16

// stateRegion is the columns that a block owns in every slot of the recurrent state. See device.Slots.
type stateRegion struct{ lo, hi int }

// stateRegion gives a block that many floats of each sequence's state on this rank. A block asks once.
func (b *builder) stateRegion(floats int) stateRegion {
	lo := b.stateWidth
	if b.embeds {
		lo = 0 // no sequence continues, so each block may overwrite the state of the one before
	}
	b.stateWidth = max(b.stateWidth, lo+(floats+stateAlignment-1)/stateAlignment*stateAlignment)
	return stateRegion{lo, lo + floats}
}

// state is a region of all the slots.
func (p *pass) state(r stateRegion) device.Tensor { return p.states.ColRange(r.lo, r.hi) }

// StateBytes is the memory that one slot of recurrent state takes on this rank. Most models have none.
func (m *Decoder) StateBytes() int { return m.stateShape(1).Bytes() }

// AllocStates makes the slots that Spans name. If the model has state, it must come before the first Forward.
func (m *Decoder) AllocStates(slots int) (err error) {
	if m.stateWidth > 0 {
		m.states, err = m.d.Alloc(m.stateShape(slots))
	}
	return err
}

func (m *trunk) stateShape(slots int) device.Shape {
	return device.Dense(device.F32, slots, m.stateWidth)
}
