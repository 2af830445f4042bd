// Finds races from the order of accesses rather than from wrong results, in kernels that were
// compiled to report each one (LOCKSTEP_STANDIN_RACES).
//
// Two threads' accesses to a byte race if one writes, unless a __syncthreads of their block or a
// __syncwarp of their warp lies between. An atomic counts as a read. A launch that has called
// __threadfence is trusted to order its own blocks.
#pragma once

namespace standin::simt::races {

void begin_grid();
void begin_block();
void pass_barrier();

}  // namespace standin::simt::races
