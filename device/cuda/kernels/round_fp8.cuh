// Rounding the input of an FP8 product to E4M3: in a kernel of its own, or in the one that makes that input.
//
// All these kernels round the 16-bit numbers that the input holds, so they give the same codes. A block takes a row,
// and a thread takes 4 columns at a time, for which every row is aligned.
#pragma once

#include "activation.cuh"
#include "e4m3.cuh"
#include "norm.cuh"

// With scales by block, so many columns share one. They are those of a warp.
constexpr int kScaleBlock = 4 * kWarp;

// Where a row's codes and scales go.
struct QuantizedRow {
  uint8_t* codes;
  float* scales;
  int part_rows;
  float fixed_scale;

  // With part_rows 0 there is a scale for each row. Otherwise there is one for each block of a row, and each
  // part of so many rows has its scales together, column by column. fixed_scale, unless it is 0, is every scale.
  __device__ __forceinline__ QuantizedRow(uint8_t* all_codes, int64_t stride, float* all_scales, int part_rows,
                                          float fixed_scale, int row, int cols)
      : codes(all_codes + row * stride), scales(all_scales + row), part_rows(part_rows), fixed_scale(fixed_scale) {
    if (part_rows) scales += (int64_t)(row - row % part_rows) * (cols / kScaleBlock - 1);
  }

  __device__ __forceinline__ void store(int col, const Pack<float, 4>& values, float scale) const {
    const float inverse = 1.0f / scale;
    Pack<uint8_t, 4> rounded;
#pragma unroll
    for (int i = 0; i < 4; i++) rounded.at[i] = to_e4m3(values.at[i] * inverse);
    *reinterpret_cast<Pack<uint8_t, 4>*>(codes + col) = rounded;
    if (part_rows ? col % kScaleBlock == 0 : col == 0) scales[col / kScaleBlock * part_rows] = scale;
  }
};

// Passes over NaN, which its own code carries into the product.
__device__ __forceinline__ float largest_size(const Pack<float, 4>& v) {
  return fmaxf(fmaxf(fmaxf(fabsf(v.at[0]), fabsf(v.at[1])), fmaxf(fabsf(v.at[2]), fabsf(v.at[3]))), 0.0f);
}

// The floor keeps the inverse of a scale finite in a row of zeros.
__device__ __forceinline__ float scale_for(float largest) { return fmaxf(largest, 0x1p-100f) / kMaxE4M3; }

__device__ __forceinline__ Pack<float, 4> load_16_bit(int type, const uint16_t* from) {
  return load_pack<4>(type == kF16 ? kF16 : kBF16, from, 0);
}

// Rounds a row of a 16-bit type. make(col) gives its values from col on, and leaves them in the row.
template <typename Make>
__device__ __forceinline__ void quantize_row(const QuantizedRow& to, const uint16_t* row, int type, int cols, Make make) {
  const int first = threadIdx.x * 4, step = blockDim.x * 4;
  if (to.part_rows || to.fixed_scale != 0) {
    for (int col = first; col < cols; col += step) {
      const Pack<float, 4> values = make(col);
      to.store(col, values, to.fixed_scale != 0 ? to.fixed_scale : scale_for(warp_reduce(largest_size(values), Max())));
    }
    return;
  }
  Pack<float, 4> kept = {};
  float largest = 0;
  for (int col = first; col < cols; col += step) {
    const Pack<float, 4> values = make(col);
    largest = fmaxf(largest, largest_size(values));
    if (col == first) kept = values;
  }
  const float scale = scale_for(block_reduce(largest, Max()));
  for (int col = first; col < cols; col += step) to.store(col, col == first ? kept : load_16_bit(type, row + col), scale);
}

// Rounds a row that is in memory. A thread reads the columns that add_norm_row has it write, so it needs no barrier.
__device__ __forceinline__ void quantize_stored_row(const QuantizedRow& to, const uint16_t* row, int type, int cols) {
  quantize_row(to, row, type, cols, [&](int col) { return load_16_bit(type, row + col); });
}

// Grid: rows. The two differ only in name, so that the start-up check can retire one way of scaling and keep the other.
#define QUANTIZE_KERNEL(name)                                                                                      \
  extern "C" __global__ void __launch_bounds__(1024)                                                               \
      name(const uint16_t* x, int64_t x_stride, int x_type, int cols, uint8_t* codes, int64_t code_stride,         \
           float* scales, int part_rows, float fixed_scale) {                                                      \
    take_turn();                                                                                                   \
    const QuantizedRow to(codes, code_stride, scales, part_rows, fixed_scale, blockIdx.x, cols);                   \
    quantize_stored_row(to, x + blockIdx.x * x_stride, x_type, cols);                                              \
  }
QUANTIZE_KERNEL(quantize_by_row)
QUANTIZE_KERNEL(quantize_by_block)

// Grid: rows. Is add_norm, and then the rounding of dst.
extern "C" __global__ void __launch_bounds__(1024, 1)
    add_norm_quantize(uint16_t* dst, int64_t dst_stride, int dst_type, void* x, int64_t x_stride, int x_type, const void* delta,
                      int64_t delta_stride, int delta_type, const float* gain, const float* bias, int cols, float eps,
                      int centered, int replace, uint8_t* codes, int64_t code_stride, float* scales, int part_rows,
                      float fixed_scale) {
  dst += blockIdx.x * dst_stride;
  x = element(x_type, x, blockIdx.x * x_stride);
  if (delta) delta = element(delta_type, delta, blockIdx.x * delta_stride);
  add_norm_row<4>(dst, 0, dst_type, x, x_type, delta, delta_type, gain, bias, cols, eps, centered, replace);
  quantize_stored_row(QuantizedRow(codes, code_stride, scales, part_rows, fixed_scale, blockIdx.x, cols), dst, dst_type, cols);
}

// A row of an FP8 product's sums, and all that is yet to be done to them. Null scales have been applied already.
struct RawSums {
  const void* sums;
  int type;
  const float *input_scale, *weight_scales, *bias;

  template <int W>
  __device__ __forceinline__ Pack<float, W> load(int col) const {
    Pack<float, W> values = load_pack<W>(sum_type(type), sums, col);
    if (weight_scales) {
      const Pack<float, W> scales = load_floats<W>(weight_scales + col);
#pragma unroll
      for (int i = 0; i < W; i++) values.at[i] = __fmul_rn(values.at[i], *input_scale * scales.at[i]);
    }
    return bias ? plus(values, load_floats<W>(bias + col)) : values;
  }

  template <int W>
  __device__ __forceinline__ Pack<float, W> finish(int col, int cols, int activation) const {
    Pack<float, W> values = load<W>(col), ups = {};
    if (is_gated(activation)) ups = load<W>(cols + col);
#pragma unroll
    for (int i = 0; i < W; i++) values.at[i] = activated(activation, values.at[i], ups.at[i]);
    return values;
  }
};

// Is activate, after each sum has been multiplied by the scales of its row and its column, unless weight_scales is null.
extern "C" __global__ void scale_activate(void* dst, int64_t dst_stride, int dst_type, const void* src, int64_t src_stride,
                                          int src_type, const float* input_scales, const float* weight_scales,
                                          const float* bias, int cols, int activation, int width) {
  take_turn();
  const RawSums raw = {element(src_type, src, blockIdx.x * src_stride), src_type, input_scales + blockIdx.x, weight_scales, bias};
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * width;
  if (col >= cols) return;
  if (width == 4) {
    store_as<4>(dst_type, dst, blockIdx.x * dst_stride + col, raw.finish<4>(col, cols, activation));
  } else {
    store_as<1>(dst_type, dst, blockIdx.x * dst_stride + col, raw.finish<1>(col, cols, activation));
  }
}

// Grid: rows. Is scale_activate, and then the rounding of dst, whose first row is first_row of those that are rounded.
extern "C" __global__ void __launch_bounds__(1024, 1)
    scale_activate_quantize(uint16_t* dst, int64_t dst_stride, int dst_type, const void* src, int64_t src_stride, int src_type,
                            const float* input_scales, const float* weight_scales, const float* bias, int cols, int activation,
                            int first_row, uint8_t* codes, int64_t code_stride, float* scales, int part_rows,
                            float fixed_scale) {
  take_turn();
  dst += blockIdx.x * dst_stride;
  const RawSums raw = {element(src_type, src, blockIdx.x * src_stride), src_type, input_scales + blockIdx.x, weight_scales, bias};
  const QuantizedRow to(codes, code_stride, scales, part_rows, fixed_scale, first_row + blockIdx.x, cols);
  quantize_row(to, dst, dst_type, cols, [&](int col) {
    Pack<uint16_t, 4> rounded;
    store_as<4>(dst_type == kF16 ? kF16 : kBF16, rounded.at, 0, raw.finish<4>(col, cols, activation));
    *reinterpret_cast<Pack<uint16_t, 4>*>(dst + col) = rounded;
    return load_16_bit(dst_type, rounded.at);
  });
}
