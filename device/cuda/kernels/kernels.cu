// The one translation unit of Lockstep's GPU kernels. scripts/build-kernels
// compiles it into kernels.fatbin, and writes twins.go from the declarations (see gen/main.go).
//
// Entry points take scalars and pointers of at most 8 bytes. Strides count
// elements. No result depends on the order in which blocks or warps run.
//
// A kernel may start while earlier ones still run. Every thread therefore calls await_previous before it
// returns, writes, or reads anything but what only the host writes: weights, and the staged batch except Row::picked.
// The compiler moves read-only loads across that wait, so no kernel uses __restrict__, __ldg or ld.global.nc.

#include "activation.cuh"
#include "attention_decode.cuh"
#include "attention_plain.cuh"
#include "attention_prefill.cuh"
#include "copy.cuh"
#include "delta.cuh"
#include "elementwise.cuh"
#include "embed.cuh"
#include "gemv.cuh"
#include "index.cuh"
#include "moe_mma.cuh"
#include "moe_plain.cuh"
#include "ngrams.cuh"
#include "norm.cuh"
#include "pool.cuh"
#include "quantized_kernels.cuh"
#include "rope.cuh"
#include "round_fp8.cuh"
#include "route.cuh"
#include "sample.cuh"
#include "streams.cuh"
