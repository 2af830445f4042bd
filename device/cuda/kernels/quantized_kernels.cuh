// The entry points for quantised weights.
#pragma once

#include "embed.cuh"
#include "moe_plain.cuh"
#include "quantized_gemm.cuh"
#include "quantized_gemv.cuh"

// Is embed for a quantised table.
extern "C" __global__ void embed_quantized(float* dst, int64_t dst_stride, const uint8_t* codes, int code_pitch,
                                           const uint8_t* scaling, int scaling_pitch, int zeros_at, int code, int scale_type,
                                           int group, int first, int count, int cols, Row* rows, const int* picks,
                                           int64_t pick_stride, float scale, const float* positions, int64_t position_stride) {
  const QuantizedMatrix table = {codes, code_pitch, scaling, scaling_pitch, zeros_at, code, scale_type, group};
  embed_from(table, dst, dst_stride, first, count, cols, rows, picks, pick_stride, scale, positions, position_stride);
}

// Grid: (rows of dst, enough for a thread per input).
__device__ __forceinline__ void dequantize_by_element(const QuantizedProduct& p) {
  take_turn();
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col < p.inputs) store_as(p.dst_type, p.dst, blockIdx.x * p.dst_stride + col, p.w(blockIdx.x, col));
}

// Grid: as for moe_plain.
__device__ __forceinline__ void multiply_by_element(const QuantizedProduct& p) {
  plain_experts(p.w, p.dst, p.dst_stride, p.dst_type, p.x, p.x_stride, p.slots_per_row, p.inputs, p.outputs,
                p.bias, p.activation, p.bundles, p.order, p.rows, p.x_type, p.parts);
}

// These kernels all take a QuantizedProduct, and each reads of it what it needs.
#define QUANTIZED_KERNEL(name, threads, blocks, ...)                                                                     \
  extern "C" __global__ void __launch_bounds__(threads, blocks)                                                          \
      name(void* dst, int64_t dst_stride, int dst_type, const void* x, int x_stride, int x_type, int rows,               \
           const uint8_t* codes, int code_pitch, const uint8_t* scaling, int scaling_pitch, int zeros_at, int code,      \
           int scale_type, int group, int inputs, int outputs, const float* bias, int activation, const Bundle* bundles, \
           const int* order, int slots_per_row, int parts, int rows_per_part, int inputs_per_slice) {                    \
    const QuantizedMatrix w = {codes, code_pitch, scaling, scaling_pitch, zeros_at, code, scale_type, group};            \
    __VA_ARGS__({dst, dst_stride, dst_type, x, x_stride, x_type, rows, w, inputs, outputs, bias, activation, bundles,    \
                 order, slots_per_row, parts, rows_per_part, inputs_per_slice});                                         \
  }

QUANTIZED_KERNEL(dequantize_plain, 256, 1, dequantize_by_element)
QUANTIZED_KERNEL(moe_plain_quantized, kPlainWarps* kWarp, 1, multiply_by_element)

QUANTIZED_KERNEL(dequantize_float16, 256, 1, dequantize_by_eights<kF16>)
QUANTIZED_KERNEL(dequantize_bfloat16, 256, 1, dequantize_by_eights<kBF16>)
QUANTIZED_KERNEL(add_slices, 256, 1, sum_slices)

// A chunk of nibbles meets twice the inputs, whose registers leave room for only two blocks on a multiprocessor.
QUANTIZED_KERNEL(gemv_int8_float16, kGemvWarps* kWarp, 3, quantized_gemv<kInt8, kF16>)
QUANTIZED_KERNEL(gemv_int8_bfloat16, kGemvWarps* kWarp, 3, quantized_gemv<kInt8, kBF16>)
QUANTIZED_KERNEL(gemv_fp8_float16, kGemvWarps* kWarp, 3, quantized_gemv<kFP8, kF16>)
QUANTIZED_KERNEL(gemv_fp8_bfloat16, kGemvWarps* kWarp, 3, quantized_gemv<kFP8, kBF16>)
QUANTIZED_KERNEL(gemv_int4_float16, kGemvWarps* kWarp, 2, quantized_gemv<kInt4, kF16>)
QUANTIZED_KERNEL(gemv_int4_bfloat16, kGemvWarps* kWarp, 2, quantized_gemv<kInt4, kBF16>)
QUANTIZED_KERNEL(gemv_fp4_float16, kGemvWarps* kWarp, 1, quantized_gemv<kFP4, kF16>)  // with 2 it spills
QUANTIZED_KERNEL(gemv_fp4_bfloat16, kGemvWarps* kWarp, 2, quantized_gemv<kFP4, kBF16>)

QUANTIZED_KERNEL(gemm_int8_float16, kGemmThreads, 2, quantized_gemm<kInt8, kF16>)
QUANTIZED_KERNEL(gemm_int8_bfloat16, kGemmThreads, 2, quantized_gemm<kInt8, kBF16>)
QUANTIZED_KERNEL(gemm_fp8_float16, kGemmThreads, 2, quantized_gemm<kFP8, kF16>)
QUANTIZED_KERNEL(gemm_fp8_bfloat16, kGemmThreads, 2, quantized_gemm<kFP8, kBF16>)
QUANTIZED_KERNEL(gemm_int4_float16, kGemmThreads, 2, quantized_gemm<kInt4, kF16>)
QUANTIZED_KERNEL(gemm_int4_bfloat16, kGemmThreads, 2, quantized_gemm<kInt4, kBF16>)
QUANTIZED_KERNEL(gemm_fp4_float16, kGemmThreads, 2, quantized_gemm<kFP4, kF16>)
QUANTIZED_KERNEL(gemm_fp4_bfloat16, kGemmThreads, 2, quantized_gemm<kFP4, kBF16>)
