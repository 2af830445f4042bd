// Gated DeltaNet on tensor cores, for spans of several rows and heads of kDeltaDim.
//
// Within a chunk of 16 positions, let S be the matrix at its start, and d(t, s) the decay from position s to t.
// What position t adds to the matrix is its key times a row u(t), and these rows solve a triangular system:
//
//   u(t) + sum over s < t of beta(t) d(t, s) (k(t)·k(s)) u(s) = beta(t) (v(t) - d(t, start) k(t)·S)
//   o(t) = d(t, start) q(t)·S + sum over s <= t of d(t, s) (q(t)·k(s)) u(s)
//
// The system does not depend on S, so a block inverts those of several chunks at once. Queries and keys are rounded
// to bfloat16 before their norms, which then become factors. S stays in float32, and is rounded only as an operand.
#pragma once

#include "delta_head.cuh"

constexpr int kChunk = 16;                     // positions
constexpr int kDeltaChunks = kDeltaWarps / 2;  // that a block prepares at once
constexpr int kDeltaRows = kDeltaChunks * kChunk, kRowsOfWarp = kDeltaRows / kDeltaWarps;
constexpr int kChunkedSharedBytes = 80640;

// Rows are padded, so that a warp's accesses fall in different banks.
struct alignas(16) ChunkedShared {
  uint16_t vectors[2][kDeltaRows][kDeltaDim + 8];  // the queries and the keys
  float values[kDeltaRows][kDeltaDim + 4];         // which the results replace
  uint16_t inverse[kDeltaRows][kChunk + 8];        // of each chunk's system
  uint16_t overlaps[kDeltaRows][kChunk + 8];       // the weight of u(s) in o(t)
  float system[kDeltaRows][kChunk + 1];
  float log_decay[kDeltaRows], beta[kDeltaRows];  // the former from the chunk's start
  // The factors of v(t) and of k(t)·S in the system's right side, that of q(t)·S in o(t), and d(end, t).
  float of_value[kDeltaRows], of_recalled[kDeltaRows], of_answered[kDeltaRows], to_end[kDeltaRows];
};
static_assert(sizeof(ChunkedShared) == kChunkedSharedBytes);

// A matrix of 16 by 16 in a warp's registers: as mma's sums, and as its first operand.
using TileSums = float[2][4];
struct TileOperand {
  uint32_t at[4];
};

// Are where element [n][i] of a lane's TileSums lies in the matrix.
__device__ __forceinline__ int tile_row(int i) { return threadIdx.x % kWarp / 4 + i / 2 * 8; }
__device__ __forceinline__ int tile_column(int n, int i) { return 8 * n + threadIdx.x % 4 * 2 + i % 2; }

template <typename F>
__device__ __forceinline__ void each_in_tile(F f) {
#pragma unroll
  for (int n = 0; n < 2; n++) {
#pragma unroll
    for (int i = 0; i < 4; i++) f(n, i);
  }
}

__device__ __forceinline__ TileOperand rounded_tile(const TileSums& s) {
  return {{pair_bf16(s[0][0], s[0][1]), pair_bf16(s[0][2], s[0][3]), pair_bf16(s[1][0], s[1][1]), pair_bf16(s[1][2], s[1][3])}};
}

// Is this lane's address for an ldmatrix of the tile with that corner.
template <int Pitch>
__device__ __forceinline__ const uint16_t* in_tile(const uint16_t (*rows)[Pitch], int row, int column) {
  return &rows[row + threadIdx.x % kChunk][column + threadIdx.x % kWarp / kChunk * 8];
}

template <int Pitch>
__device__ __forceinline__ TileOperand load_tile(const uint16_t (*rows)[Pitch], int row, int column) {
  TileOperand tile;
  ldmatrix_x4(tile.at, in_tile(rows, row, column));
  return tile;
}

// Adds the product of a and the transpose of b.
__device__ __forceinline__ void add_products(TileSums& sums, const TileOperand& a, const TileOperand& b) {
  mma_bf16(sums[0], a.at, b.at[0], b.at[2]);
  mma_bf16(sums[1], a.at, b.at[1], b.at[3]);
}

// A warp fills its rows of the queries, keys and values from first on. Past the span's end they are zero.
__device__ __forceinline__ void convolve_rows(const DeltaHead& h, int first, ChunkedShared& shared) {
  const int mine = threadIdx.x / kWarp * kRowsOfWarp, col = h.first_column();
#pragma unroll 1
  for (int part = 0; part < kDeltaParts; part++) {
    Quad taps[kConvTaps], inputs[kPastRows + kRowsOfWarp];
    h.load_taps(taps, part);
#pragma unroll
    for (int i = 0; i < kPastRows + kRowsOfWarp; i++) inputs[i] = h.input(part, lesser(first + mine + i - kPastRows, h.span.count - 1));
#pragma unroll
    for (int i = 0; i < kRowsOfWarp; i++) {
      const Quad out = first + mine + i < h.span.count ? convolved(inputs + i, taps) : Quad{};
      if (part == kValuePart) {
        store_as<4>(kF32, shared.values[mine + i], col, out);
      } else {
        store_as<4>(kBF16, shared.vectors[part][mine + i], col, out);
      }
    }
  }
}

// A thread takes a row. Past the span's end nothing decays, and nothing is learnt.
__device__ __forceinline__ void gate_rows(const DeltaHead& h, int first, ChunkedShared& shared) {
  const int row = first + threadIdx.x;
  float sum = row < h.span.count ? h.log_decay(row) : 0.0f;
  shared.beta[threadIdx.x] = row < h.span.count ? h.beta(row) : 0.0f;
#pragma unroll
  for (int step = 1; step < kChunk; step *= 2) {
    const float before = __shfl_up_sync(kAllLanes, sum, step);
    if (threadIdx.x % kChunk >= step) sum += before;
  }
  shared.log_decay[threadIdx.x] = sum;
}

// A lane works out one column of the inverse, by forward substitution.
__device__ __forceinline__ void invert_system(int start, int column, ChunkedShared& shared) {
  float solved[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; t++) {
    solved[t] = t == column ? 1.0f : 0.0f;
#pragma unroll
    for (int s = 0; s < t; s++) solved[t] -= shared.system[start + t][s] * solved[s];
    store_as(kBF16, shared.inverse[start + t], column, solved[t]);
  }
}

// Two warps prepare the chunk that starts at that row: one from its queries, and one from its keys.
__device__ __forceinline__ void prepare_chunk(const DeltaHead& h, int part, int start, ChunkedShared& shared) {
  TileSums with_self = {}, with_keys = {};
#pragma unroll
  for (int dim = 0; dim < kDeltaDim; dim += kChunk) {
    const TileOperand own = load_tile(shared.vectors[part], start, dim);
    add_products(with_self, own, own);
    add_products(with_keys, own, load_tile(shared.vectors[kKeyPart], start, dim));
  }
  const int lane = threadIdx.x % kWarp;
  const float* log_decay = shared.log_decay + start;
  float factors[2];  // of this lane's two rows
#pragma unroll
  for (int n = 0; n < 2; n++) {
    // A row's sum of squares is on the diagonal.
    const int t = tile_row(2 * n), row = start + t;
    const float squares = __shfl_sync(kAllLanes, t % 2 ? with_self[n][2 * n + 1] : with_self[n][2 * n], t % 8 * 4 + t % 8 / 2);
    const float scale = part == kKeyPart ? h.key_scale(squares) : h.query_scale(squares);
    factors[n] = part == kKeyPart ? shared.beta[row] * scale * scale : scale;
    if (lane % 4 != 0) continue;
    if (part == kKeyPart) {
      shared.of_value[row] = shared.beta[row] * scale;
      shared.of_recalled[row] = factors[n] * expf(log_decay[t]);
      shared.to_end[row] = expf(log_decay[kChunk - 1] - log_decay[t]);
    } else {
      shared.of_answered[row] = factors[n] * expf(log_decay[t]);
    }
  }
  each_in_tile([&](int n, int i) {
    const int t = tile_row(i), s = tile_column(n, i);
    const float weight = s <= t ? factors[i / 2] * expf(log_decay[t] - log_decay[s]) * with_keys[n][i] : 0.0f;
    if (part == kKeyPart) {
      shared.system[start + t][s] = weight;
    } else {
      store_as(kBF16, shared.overlaps[start + t], s, weight);
    }
  });
  __syncwarp();
  if (part == kKeyPart && lane < kChunk) invert_system(start, lane, shared);
}

// A warp's kDeltaStrip columns of the matrix, transposed. Every product has these as its rows,
// so the sums of one are the first operand of the next, and warps need nothing from each other.
using DeltaStrip = TileSums[kDeltaDim / kChunk];

// Takes a strip through the chunk that starts at that row.
__device__ __forceinline__ void scan_chunk(DeltaStrip& strip, int start, ChunkedShared& shared) {
  const int mine = threadIdx.x / kWarp * kDeltaStrip;
  TileSums right_side = {}, result = {}, change = {};
#pragma unroll
  for (int tile = 0; tile < kDeltaDim / kChunk; tile++) {
    const TileOperand state = rounded_tile(strip[tile]);
    add_products(right_side, state, load_tile(shared.vectors[kKeyPart], start, tile * kChunk));
    add_products(result, state, load_tile(shared.vectors[kQueryPart], start, tile * kChunk));
  }
  each_in_tile([&](int n, int i) {
    const int row = start + tile_column(n, i);
    right_side[n][i] = shared.of_value[row] * shared.values[row][mine + tile_row(i)] - shared.of_recalled[row] * right_side[n][i];
    result[n][i] *= shared.of_answered[row];
  });
  add_products(change, rounded_tile(right_side), load_tile(shared.inverse, start, 0));
  add_products(result, rounded_tile(change), load_tile(shared.overlaps, start, 0));
  each_in_tile([&](int n, int i) {
    const int row = start + tile_column(n, i);
    shared.values[row][mine + tile_row(i)] = result[n][i];
    change[n][i] *= shared.to_end[row];
  });

  const TileOperand decayed = rounded_tile(change);
  const float decay = expf(shared.log_decay[start + kChunk - 1]);
#pragma unroll
  for (int tile = 0; tile < kDeltaDim / kChunk; tile++) {
    uint32_t keys[4];
    ldmatrix_x4_trans(keys, in_tile(shared.vectors[kKeyPart], start, tile * kChunk));
    each_in_tile([&](int n, int i) { strip[tile][n][i] *= decay; });
    mma_bf16(strip[tile][0], decayed.at, keys[0], keys[1]);
    mma_bf16(strip[tile][1], decayed.at, keys[2], keys[3]);
  }
}

// Calls f with each of a lane's elements of a strip, and its index in the matrix.
template <typename F>
__device__ __forceinline__ void each_in_strip(DeltaStrip& strip, F f) {
#pragma unroll
  for (int tile = 0; tile < kDeltaDim / kChunk; tile++) {
    each_in_tile([&](int n, int i) {
      f(strip[tile][n][i], (tile * kChunk + tile_column(n, i)) * kDeltaDim + (int)threadIdx.x / kWarp * kDeltaStrip + tile_row(i));
    });
  }
}

__device__ __forceinline__ void delta_chunked_span(DeltaHead h) {
  h.key_dim = h.value_dim = kDeltaDim;  // as they are already, but now the compiler knows
  ChunkedShared& shared = *reinterpret_cast<ChunkedShared*>(dynamic_shared());
  const int warp = threadIdx.x / kWarp;
  DeltaStrip strip = {};
  if (h.span.position > 0) each_in_strip(strip, [&](float& element, int index) { element = h.matrix(h.span.from)[index]; });

  for (int first = 0; first < h.span.count; first += kDeltaRows) {
    const int rows = lesser(h.span.count - first, kDeltaRows), start = warp % kDeltaChunks * kChunk;
    if (threadIdx.x < kDeltaRows) gate_rows(h, first, shared);
    convolve_rows(h, first, shared);
    __syncthreads();
    if (start < rows) prepare_chunk(h, warp / kDeltaChunks, start, shared);
    __syncthreads();
    for (int row = 0; row < rows; row += kChunk) scan_chunk(strip, row, shared);
    __syncthreads();
    // A warp finishes the rows that it fills next, so no barrier comes between.
#pragma unroll
    for (int i = 0; i < kRowsOfWarp; i++) {
      const int row = warp * kRowsOfWarp + i;
      if (row < rows) h.finish(first + row, load_floats<4>(shared.values[row] + h.first_column()));
    }
  }

  each_in_strip(strip, [&](float& element, int index) { h.matrix(h.span.to)[index] = element; });
  h.keep_past();
}
