// The arithmetic of a matrix product, with float32 sums.
#pragma once

#include <library_types.h>

#include <climits>
#include <cstddef>

namespace standin {

// Element (i, j) of a Matrix is number i*row_step + j*column_step from data.
struct Matrix {
  char* data;
  cudaDataType type;
  size_t row_step, column_step;
};

// Scales multiplies the elements of a product's input. A line is a row of a, or a column of b.
// Element i of line l takes number l/lines*line_step + i/elements*element_step from data.
struct Scales {
  const float* data = nullptr;  // or null for none
  int lines = 1, elements = INT_MAX;
  size_t line_step = 0, element_step = 0;
};

// Gemm is c = alpha*a*b + beta*c, for a of m x k and b of k x n. With beta 0, c is not read.
struct Gemm {
  Matrix a, b, c;
  int m, n, k;
  float alpha, beta;
  bool tf32;  // float32 inputs keep 10 bits of mantissa
  Scales a_scales = {}, b_scales = {};
  int algorithm = 0;  // like m and n, it changes the order of the sums

  void run() const;
};

}  // namespace standin
