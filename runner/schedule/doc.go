// Package schedule decides what each forward pass computes: continuous
// batching, chunked prefill, paged KV with preemption, and the prefix cache.
//
// It has no clock, goroutine or I/O, and cannot fail. The same calls yield the
// same plans, so every rank runs its own Scheduler and they stay in step.
//
// # Cache groups
//
// The layers of a model that keep the same positions form a CacheGroup, with a pool of pages of its
// own. A full group keeps every position of a sequence, and a window group only those that a
// later token will attend to. The allocator hides the groups from the rest of the Scheduler. A
// prompt skips a cached prefix if every group still has the pages that the row after it reads.
//
// A page that leaves a window stays in the prefix cache if that costs no memory, as on a GPU. Where
// Limits.Reserve saves memory, only the likely ones stay (see allocator.wanted), and the others are the
// first to be overwritten. A prefix that ends well before its first prompt does may then be computed
// twice, and is found from the third prompt on.
// A model with no full group keeps the latest Limits.Reserve pages to leave its windows, so it
// loses a prefix that is followed by more than those.
//
// Latent attention would be a full group with smaller pages.
//
// # Recurrent state
//
// A recurrent layer sums up a sequence in a state of fixed size, which cannot be wound back. Each running
// sequence has a slot for it, and a prompt skips a cached prefix only up to a snapshot of the state.
//
// A sequence leaves a snapshot at the last page boundary of each prefix that it is seen to share (see states.parts).
// Its span ends there, its slot becomes the snapshot, and its next span reads that and writes a new slot, so
// nothing is copied. Waiting sequences with that prefix let others pass until the snapshot is planned, and read
// it from the next pass on. A prefix whose second prompt arrives after the first has run past its end is computed twice,
// unless Prompt.Shared foretold it. A preempted sequence loses its state, and goes back to a snapshot or to its start.
//
// # Several tokens in a step
//
// A sequence takes one pick in a step, and nothing is rolled back. Speculative decoding
// and block diffusion would need both, and would change these places:
//
//   - extend already gives a sequence several rows in a Span, each with a Draw, to score a
//     prompt. Draft tokens would be such rows after the last known token.
//   - Commit would accept a sequence's picks up to the first that differs from its draft, and set
//     sequence.planned back to there. Later rows overwrite what the rejected ones stored. Recurrent state
//     would need a slot to return to.
//   - allocator.slide would follow the accepted position in place of planned, so that a window keeps
//     the pages to which it may return. Only pages of committed tokens are published, as now.
//   - A sequence with drafts in flight would sit the next pass out, as one that awaits its mask does.
package schedule
