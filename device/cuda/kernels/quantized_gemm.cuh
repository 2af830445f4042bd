// The product of a batch of rows with a quantised matrix. Codes and x arrive in shared memory some steps ahead.
// Each warp unpacks its own lines in registers, and multiplies them with all the block's rows.
#pragma once

#include "quantized_block.cuh"

constexpr int kGemmThreads = 4 * kWarp;
constexpr int kGemmLines = 128, kGemmRows = 64;  // of the matrix in a block, and of x at most
constexpr int kGemmRowStep = 16;                 // rows that are multiplied or skipped together
constexpr int kGemmStepBytes = 4 * kChunkBytes;  // of a line in a stage
constexpr int kGemmStages = 4;

template <int Code, int Type>
struct QuantizedGemm {
  using U = Unpacker<Code, Type>;
  static constexpr int kStep = 4 * U::kPerChunk;  // inputs in a stage
  static constexpr int kEights = kStep / 8;       // in a stage's row of x
  static constexpr int kMine = 4;                 // lines of a lane, in its warp's two squares
  static constexpr int kCodeChunks = kMine * kGemmThreads, kRowsAtOnce = kGemmThreads / kEights;
  static constexpr int kSumStride = kGemmLines + 4;  // which spreads a warp's sums over all banks

  typedef float Sums[kMine / 2][kGemmRows / 8][4];

  // A stage has each thread's chunks of codes, and then the rows of x. There eight e of quad lane t is
  // at 4e + t, but odd rows swap neighbouring fours, so that eight lanes read all banks together.
  static __device__ __forceinline__ int swizzled(int row, int place) { return place ^ row % 2 * 4; }

  static __device__ __forceinline__ void multiply(Sums& sums, const Eight* stage, int count, const U& unpacker,
                                                  const QuantizedLine (&lines)[kMine], const StoredScale (&stored)[kMine], int input) {
    const int group = threadIdx.x % kWarp / 4;
    Eight codes[kMine];
#pragma unroll
    for (int l = 0; l < kMine; l++) codes[l] = stage[l * kGemmThreads + threadIdx.x];
    PairScale scales[kMine];
#pragma unroll
    for (int e = 0; e < U::kEights; e++) {
      const Eight* from = stage + kCodeChunks + group * kEights + swizzled(group, 4 * e + threadIdx.x % 4);
      Eight x[kGemmRows / 8], numbers[kMine];
#pragma unroll
      for (int n = 0; n < kGemmRows / 8; n++) {
        if (8 * n / kGemmRowStep * kGemmRowStep < count) x[n] = from[8 * n * kEights];
      }
#pragma unroll
      for (int l = 0; l < kMine; l++) {
        if (e % U::kEightsPerScale == 0) scales[l] = unpacker.scale_at(lines[l], stored[l], input + 8 * e);
        numbers[l] = U::unpack(&codes[l].at[e * U::kBits / 4], scales[l]);
      }
#pragma unroll
      for (int top = 0; top < kGemmRows; top += kGemmRowStep) {
        if (top >= count) break;
#pragma unroll
        for (int i = 0; i < kGemmRowStep / 8 * kMine / 2; i++) {
          const int n = top / 8 + i / 2, square = i % 2;
          gemv_step<Type>(sums[square][n], numbers[2 * square], numbers[2 * square + 1], x[n]);
        }
      }
    }
  }

  // The sums pass through shared memory, so that a warp stores neighbouring outputs.
  static __device__ __forceinline__ void store(const QuantizedProduct& p, const BlockRows& rows, const Sums& sums,
                                               const QuantizedLine (&lines)[kMine], int first_square, int first_row) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    float* all = reinterpret_cast<float*>(dynamic_shared());
    __syncthreads();  // no warp still reads a stage
#pragma unroll
    for (int l = 0; l < kMine; l++) {
      const float factor = lines[l].factor();
#pragma unroll
      for (int i = 0; i < kGemmRows / 4; i++) {
        const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (row < rows.count) all[row * kSumStride + (warp * kMine + l) * 8 + lane / 4] = sums[l / 2][i / 2][l % 2 * 2 + i % 2] * factor;
      }
    }
    __syncthreads();

    const int each = outputs_per_square(p), first_output = first_square * each;
    const int outputs = lesser(kGemmLines / 16 * each, p.outputs - first_output);
#pragma unroll 1
    for (int row = warp; row < rows.count; row += kGemmThreads / kWarp) {
      const int of_dst = first_row + rows.of_dst(p, row);
      const float* of_row = all + row * kSumStride;
#pragma unroll
      for (int i = 0; i < kGemmLines / kWarp; i++) {
        const int output = i * kWarp + lane, line = each == 16 ? output : output / 8 * 16 + output % 8;
        if (output < outputs) store_output(p, of_dst, first_output + output, of_row[line], of_row[line | 8]);
      }
    }
  }

  static __device__ __forceinline__ void run(const QuantizedProduct& p) {
    take_turn();
    const BlockRows rows(p, blockIdx.x % p.parts, p.rows_per_part);
    if (rows.count <= 0) return;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, first_square = blockIdx.x / p.parts * (kGemmLines / 16);
    const int slice = p.bundles ? 0 : blockIdx.y, begin = slice * p.inputs_per_slice, end = lesser(begin + p.inputs_per_slice, p.inputs);
    const int mine = lane % 4 * U::kPerChunk;

    const U unpacker(p.w);
    QuantizedLine lines[kMine];
#pragma unroll
    for (int l = 0; l < kMine; l++) lines[l] = rows.line(p, first_square + 2 * warp + l / 2, l % 2 * 8 + lane / 4);
    // A thread fetches the same place of several rows of x.
    const int x_row = threadIdx.x / kEights, place = swizzled(x_row, threadIdx.x % kEights);
    const int x_input = place % 4 * U::kPerChunk + place / 4 * 8;
    int x_rows[kGemmRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kGemmRows / kRowsAtOnce; i++) x_rows[i] = rows.of_x(p, i * kRowsAtOnce + x_row);

    const auto stage = [&](int step) {
      return reinterpret_cast<Eight*>(dynamic_shared()) + (unsigned)step % kGemmStages * (kCodeChunks + p.rows_per_part * kEights);
    };
    const auto fetch = [&](int step) {
      if (const int first = begin + step * kStep; first < end) {
        Eight* into = stage(step) + threadIdx.x;
#pragma unroll
        for (int l = 0; l < kMine; l++) cp_async_16(into + l * kGemmThreads, U::codes_at(lines[l], first + mine), first + mine < end);
        const uint16_t* x = static_cast<const uint16_t*>(p.x) + first + x_input;
#pragma unroll
        for (int i = 0; i < kGemmRows / kRowsAtOnce; i++) {
          if (i * kRowsAtOnce / kGemmRowStep * kGemmRowStep >= rows.count) break;
          cp_async_16(into + kCodeChunks + i * kGemmThreads, x + (int64_t)x_rows[i] * p.x_stride, first + x_input < end);
        }
      }
      cp_async_commit();
    };
    StoredScale next[kMine];
    const auto fetch_scales = [&](int input) {
#pragma unroll
      for (int l = 0; l < kMine; l++) next[l] = input < end ? unpacker.fetch_scale(lines[l], input) : StoredScale{};
    };

    Sums sums = {};
    fetch_scales(begin + mine);
#pragma unroll 1
    for (int step = 0; step < kGemmStages - 1; step++) fetch(step);
#pragma unroll 1
    for (int step = 0, first = begin; first < end; step++, first += kStep) {
      cp_async_wait<kGemmStages - 2>();
      __syncthreads();  // this stage is complete, and no warp still reads the one before
      fetch(step + kGemmStages - 1);
      const StoredScale stored[kMine] = {next[0], next[1], next[2], next[3]};
      fetch_scales(first + kStep + mine);
      multiply(sums, stage(step), rows.count, unpacker, lines, stored, first + mine);
    }
    store(p, rows, sums, lines, first_square, slice * p.rows);
  }
};

// Grid: (parts for each kGemmLines lines, bundles or slices). Dynamic shared memory: the stages. A part has rows_per_part
// rows, a multiple of kGemmRowStep. inputs and the stride of x are multiples of 8, and inputs_per_slice is one of a stage's.
// Slice s puts its share of the product in the rows of dst from s*rows on.
template <int Code, int Type>
__device__ __forceinline__ void quantized_gemm(const QuantizedProduct& p) {
  QuantizedGemm<Code, Type>::run(p);
}

// Ends a product whose inputs were cut into slices, which number parts. x holds their float32 sums.
// Grid: (rows, enough for a thread per output).
__device__ __forceinline__ void sum_slices(const QuantizedProduct& p) {
  take_turn();
  const int output = blockIdx.y * blockDim.x + threadIdx.x;
  if (output >= p.outputs) return;
  float sum = 0, up = 0;
  for (int slice = 0; slice < p.parts; slice++) {
    const float* sums = static_cast<const float*>(p.x) + (slice * p.rows + blockIdx.x) * p.x_stride;
    sum += sums[output];
    if (is_gated(p.activation)) up += sums[p.outputs + output];
  }
  store_output(p, blockIdx.x, output, sum, up);
}
