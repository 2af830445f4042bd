#include "cublas/gemm.h"

#include <algorithm>
#include <vector>

#include "common/number.h"

namespace standin {
namespace {

constexpr int kLanes = 8, kTile = 4;

template <class Visit>
void with_elements(const Matrix& matrix, Visit visit) {
  if (matrix.type == CUDA_R_16F) return visit(reinterpret_cast<F16*>(matrix.data));
  if (matrix.type == CUDA_R_16BF) return visit(reinterpret_cast<BF16*>(matrix.data));
  visit(reinterpret_cast<float*>(matrix.data));
}

__m256 load(const float* x) { return _mm256_loadu_ps(x); }
__m256 load(const F16* x) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x))); }
__m256 load(const BF16* x) {
  __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

// widen copies count elements, step apart, to float32.
void widen(float* to, const Matrix& matrix, size_t first, size_t step, int count, bool tf32) {
  if (matrix.type == CUDA_R_8F_E4M3) {
    for (int i = 0; i < count; i++) to[i] = from_e4m3(matrix.data[first + i * step]);
    return;
  }
  with_elements(matrix, [&](auto* from) {
    int i = 0;
    for (; step == 1 && i + kLanes <= count; i += kLanes) _mm256_storeu_ps(to + i, load(from + first + i));
    for (; i < count; i++) to[i] = from[first + i * step];
  });
  for (int i = 0; tf32 && i < count; i++) *reinterpret_cast<uint32_t*>(to + i) &= ~0x1fffu;
}

void scale(float* values, const Scales& s, int line, int count) {
  for (int i = 0; s.data && i < count; i++) values[i] *= s.data[line / s.lines * s.line_step + i / s.elements * s.element_step];
}

// dots gives the products of kTile consecutive rows with one column. It starts at an element, and wraps around.
__m128 dots(const float* rows, const float* column, size_t length, size_t start) {
  __m256 sums[kTile] = {};
  for (size_t done = 0, i = start; done < length; done += kLanes, i = i + kLanes == length ? 0 : i + kLanes) {
#pragma GCC unroll 4
    for (int r = 0; r < kTile; r++) sums[r] = _mm256_fmadd_ps(load(rows + r * length + i), load(column + i), sums[r]);
  }
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
  return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}

}  // namespace

void Gemm::run() const {
  size_t length = (k + kLanes - 1) / kLanes * kLanes;
  size_t start = length ? size_t(m / 8 + n + algorithm) * kLanes % length : 0;
  std::vector<float> columns(n * length), rows(kTile * length);
  for (int j = 0; j < n; j++) {
    widen(columns.data() + j * length, b, j * b.column_step, b.row_step, k, tf32);
    scale(columns.data() + j * length, b_scales, j, k);
  }
  for (int i = 0; i < m; i += kTile) {
    int tile = std::min(kTile, m - i);
    for (int r = 0; r < tile; r++) {
      widen(rows.data() + r * length, a, (i + r) * a.row_step, a.column_step, k, tf32);
      scale(rows.data() + r * length, a_scales, i + r, k);
    }
    with_elements(c, [&](auto* elements) {
      for (int j = 0; j < n; j++) {
        __m128 sums = dots(rows.data(), columns.data() + j * length, length, start);
        for (int r = 0; r < tile; r++) {
          auto& element = elements[(i + r) * c.row_step + j * c.column_step];
          element = beta == 0 ? alpha * sums[r] : alpha * sums[r] + beta * element;
        }
      }
    });
  }
}

}  // namespace standin
