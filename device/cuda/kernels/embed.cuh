// The embedding lookup.
#pragma once

#include "batch.cuh"

// table gives the number at a row and a column.
template <typename Table>
__device__ __forceinline__ void embed_from(const Table& table, float* dst, int64_t dst_stride, int first, int count, int cols,
                                           Row* rows, const int* picks, int64_t pick_stride, float scale,
                                           const float* positions, int64_t position_stride) {
  take_turn();
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  Row& row = rows[blockIdx.x];
  int token = row.token;
  if (token < 0) {
    token = picks[~token * pick_stride];
    if (col == 0) row.picked = token;
  }
  token -= first;
  float value = 0;
  if (token >= 0 && token < count) {
    value = table(token, col) * scale;
    if (positions && row.position >= 0) value += positions[row.position * position_stride + col];
  }
  dst[blockIdx.x * dst_stride + col] = value;
}

// Grid: (rows, enough for a thread per column). table holds the tokens from first to first+count-1. positions may be null.
extern "C" __global__ void embed(float* dst, int64_t dst_stride, const void* table, int64_t table_stride, int table_type,
                                 int first, int count, int cols, Row* rows, const int* picks, int64_t pick_stride,
                                 float scale, const float* positions, int64_t position_stride) {
  const auto at = [&](int token, int col) { return load_as(table_type, table, token * table_stride + col); };
  embed_from(at, dst, dst_stride, first, count, cols, rows, picks, pick_stride, scale, positions, position_stride);
}
