// Hopper's asynchronous products, from "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX ISA manual.
// Each warp computes its own 16 rows. The calls are those of the running thread.
#pragma once

#include "simt/kernel.h"

namespace standin::simt::wgmma {

enum class Type { kF16, kBF16, kE4M3 };

// Operands is what one lane passes.
struct Operands {
  Type type;
  int columns;
  float* d;
  const uint32_t* a_registers;  // or null, if a describes shared memory
  uint64_t a, b;
  bool adds, b_transposed;
};

void fence(Site site);
void multiply(const Operands& operands, Site site);
void commit(Site site);
void wait(size_t groups_left, Site site);

// A thread's copies into shared memory must pass a proxy fence before a product may read them.
void note_copy_landed();
void fence_proxy();

void end_thread();

}  // namespace standin::simt::wgmma
