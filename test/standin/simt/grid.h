// Runs a kernel's grid on the calling thread, which must be the engine's.
#pragma once

#include <string>

#include "simt/kernel.h"

namespace standin::simt {

// A grid that overlaps the one before still runs after it, but each thread must wait as if it did not.
void run_grid(const Kernel& kernel, const uint64_t* arguments, Dim grid, Dim block, size_t dynamic_bytes, bool overlaps);

// running_block changes with each block, and is 0 between grids. It is safe in a signal handler.
uint64_t running_block();

// abandon_grid forgets a grid that has faulted, and says where it was, if one was running.
std::string abandon_grid();

}  // namespace standin::simt
