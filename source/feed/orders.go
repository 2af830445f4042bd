package feed

import "cmp"

// Orders are what a server has asked of a worker. None is ever withdrawn.
// Stop outranks Drain, which outranks a change of model. Only an Assignable worker changes its model.
type Orders struct {
	Drain bool   `json:"drain,omitempty"` // finish what is held, and exit
	Stop  bool   `json:"stop,omitempty"`  // report it as interrupted, and exit
	Model string `json:"load,omitempty"`  // finish it, and start new ranks with this model
	// Reassign is like Model, but the new ranks call Assign to learn which. A Lockstep server never asks for it.
	Reassign bool `json:"-"`
}

// Any reports whether there is an order. A worker that has one gets no more work.
func (o Orders) Any() bool { return o != Orders{} }

// Exit reports whether the worker is to exit.
func (o Orders) Exit() bool { return o.Drain || o.Stop }

// And adds later orders.
func (o Orders) And(later Orders) Orders {
	return Orders{
		Drain:    o.Drain || later.Drain,
		Stop:     o.Stop || later.Stop,
		Model:    cmp.Or(o.Model, later.Model),
		Reassign: o.Reassign || later.Reassign,
	}
}
