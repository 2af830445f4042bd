package device

// Slots says where a Span finds and leaves its sequence's recurrent state.
//
// A model's states are one F32 tensor from Alloc, with a row for each slot. A block owns a range of its
// columns, laid out as its op likes, and gives the op that range. For each Span the op starts from slot
// From, or from zeros if the Span's Position is 0, and leaves all of the state after the last row in slot To.
//
// From equals To as a sequence goes on. Where they differ, From is a snapshot, which stays as it is, and To may hold
// anything at first, NaN too. Several Spans of a batch may read one snapshot, but no Span names another's To.
type Slots struct{ From, To int32 }
