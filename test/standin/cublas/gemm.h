// The arithmetic of a matrix product, with float32 sums.
#pragma once

#include <library_types.h>

#include <cstddef>

namespace standin {

// Element (i, j) of a Matrix is number i*row_step + j*column_step from data.
struct Matrix {
  char* data;
  cudaDataType type;
  size_t row_step, column_step;
};

// Gemm is c = alpha*a*b + beta*c, for a of m x k and b of k x n. With beta 0, c is not read.
struct Gemm {
  Matrix a, b, c;
  int m, n, k;
  float alpha, beta;
  bool tf32;  // float32 inputs keep 10 bits of mantissa

  void run() const;
};

}  // namespace standin
