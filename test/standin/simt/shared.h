// The running block's shared memory, and the asynchronous copies on their way into it.
#pragma once

#include "simt/kernel.h"

namespace standin::simt {

void set_shared(Range static_shared, size_t dynamic_bytes);
void poison_shared();

void forget_copies();  // of the running thread

}  // namespace standin::simt
