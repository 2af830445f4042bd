// What the tensor-core kernels for quantised weights share: which rows of x and of the matrix a block has, and how it ends.
//
// The matrix is taken in squares of 16 lines, the height of an mma. A square has 16 outputs, or the gates and then the ups of 8.
#pragma once

#include "quantized_unpack.cuh"

__device__ __forceinline__ int outputs_per_square(const QuantizedProduct& p) { return is_gated(p.activation) ? 8 : 16; }

// The rows of x that a block multiplies, all by one matrix.
struct BlockRows {
  int first, count;  // of x's rows, or in an MoE layer of the order; count may be 0 or less
  int expert;

  // Takes a part of x, or of the bundle blockIdx.y. In an MoE layer the kernel before must have ended.
  __device__ __forceinline__ BlockRows(const QuantizedProduct& p, int part, int rows_per_part) {
    Bundle bundle = {0, 0, p.rows};
    if (p.bundles) bundle = p.bundles[blockIdx.y];
    first = bundle.first + part * rows_per_part;
    count = lesser(bundle.count - part * rows_per_part, rows_per_part);
    expert = bundle.expert;
  }

  __device__ __forceinline__ int of_dst(const QuantizedProduct& p, int i) const { return p.bundles ? p.order[first + i] : first + i; }

  // Past count it repeats the last row.
  __device__ __forceinline__ int of_x(const QuantizedProduct& p, int i) const {
    const unsigned row = of_dst(p, lesser(i, count - 1));
    return p.bundles ? row / p.slots_per_row : row;
  }

  // Past the last output it repeats that.
  __device__ __forceinline__ QuantizedLine line(const QuantizedProduct& p, int square, int index) const {
    const int each = outputs_per_square(p), matrices = each == 16 ? 1 : 2, up = index >= each;
    const int output = lesser(square * each + index - up * each, p.outputs - 1);
    return QuantizedLine(p.w, (int64_t)(expert * matrices + up) * p.outputs + output);
  }
};

// Stores an output with its bias and activation. up counts only if that is gated.
__device__ __forceinline__ void store_output(const QuantizedProduct& p, int row, int output, float sum, float up) {
  if (const bool gated = is_gated(p.activation); p.bias) {
    // The expert is read anew, since a register that kept it through the product would spill.
    const int expert = p.bundles ? p.bundles[blockIdx.y].expert : 0;
    const float* bias = p.bias + expert * (gated ? 2 : 1) * p.outputs + output;
    sum += bias[0];
    if (gated) up += bias[p.outputs];
  }
  store_as(p.dst_type, p.dst, row * p.dst_stride + output, activated(p.activation, sum, up));
}
