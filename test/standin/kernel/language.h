// CUDA C++'s qualifiers and built-in variables, for g++.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <vector_functions.h>
#include <vector_types.h>

#include "kernel/arithmetic.h"
#include "kernel/atomics.h"
#include "kernel/races.h"
#include "kernel/warp.h"

#undef __global__
#undef __shared__
#undef __forceinline__
#undef __noinline__
#undef __launch_bounds__

// The build finds entry points by this attribute.
#define __global__ __attribute__((used, noipa))
// Nothing else in the library is thread-local, so its thread-local block is the static shared memory.
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
// The driver reads the bounds from the fatbin.
#define __launch_bounds__(...)
// Other threads run in the middle of a function, which the host's idea of restrict rules out.
#define __restrict__

static const standin::simt::Dim& threadIdx = standin::simt::position.thread;
static const standin::simt::Dim& blockIdx = standin::simt::position.block;
static const standin::simt::Dim& blockDim = standin::simt::position.block_size;
static const standin::simt::Dim& gridDim = standin::simt::position.grid_size;
constexpr int warpSize = 32;

inline void __syncthreads(int site = __builtin_LINE()) { standin::simt::barrier(site, true); }
inline int __syncthreads_count(int p, int site = __builtin_LINE()) { return standin::simt::barrier(site, p).yes; }
inline int __syncthreads_or(int p, int site = __builtin_LINE()) { return standin::simt::barrier(site, p).yes > 0; }
inline int __syncthreads_and(int p, int site = __builtin_LINE()) { return standin::simt::barrier(site, p).no == 0; }

[[noreturn]] inline void __trap() { standin::simt::fail(standin::simt::Fault::kTrap, "__trap"); }
