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
// Latent attention would be a full group with smaller pages. A recurrent state would be a new
// kind of group in the allocator, with one page for each sequence.
//
// # Several tokens in a step
//
// A sequence takes one pick in a step, and nothing is rolled back. Speculative decoding
// and block diffusion would need both, and would change these places:
//
//   - extend already gives a sequence several rows in a Span, each with a Draw, to score a
//     prompt. Draft tokens would be such rows after the last known token.
//   - Commit would accept a sequence's picks up to the first that differs from its draft, and set
//     sequence.planned back to there. Later rows overwrite what the rejected ones stored.
//   - allocator.slide would follow the accepted position in place of planned, so that a window keeps
//     the pages to which it may return. Only pages of committed tokens are published, as now.
//   - A sequence with drafts in flight would sit the next pass out, as one that awaits its mask does.
package schedule
