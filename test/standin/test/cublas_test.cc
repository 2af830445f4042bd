// cublasGemmEx.
#include <cublas_v2.h>

#include <thread>

#include "harness.h"

namespace {

// Product is a 5 x 11 matrix times an 11 x 3 one, with room for leading dimensions of up to 12.
struct Product : Gpu {
  cublasHandle_t handle;
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  int m = 5, n = 3, k = 11, lda = 12, ldb = 12, ldc = 6;
  float alpha = 2, beta = 0;
  cudaDataType input = CUDA_R_32F, output = CUDA_R_32F;
  CUdeviceptr a = alloc(132), b = alloc(132), c = alloc(18);

  Product() {
    OK(cublasCreate(&handle));
    OK(cublasSetStream(handle, stream));
  }
  cublasStatus_t gemm() {
    return cublasGemmEx(handle, op_a, op_b, m, n, k, &alpha, at(a), input, lda, at(b), input, ldb, &beta, at(c), output,
                        ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }
  CUdeviceptr upload_input(const Floats& x) {
    if (input == CUDA_R_16F) return upload(std::vector<__half>(x.begin(), x.end()));
    if (input == CUDA_R_16BF) return upload(std::vector<__nv_bfloat16>(x.begin(), x.end()));
    return upload(x);
  }
};

}  // namespace

CASE(products_are_column_major, "") {
  Floats a(132), b(132);
  for (int i = 0; i < 132; i++) a[i] = i * 7 % 23 - 11, b[i] = i * 5 % 19 - 9;
  for (cudaDataType type : {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF}) {
    for (int flips = 0; flips < 4; flips++) {
      Product p;
      p.input = type;
      p.op_a = flips & 1 ? CUBLAS_OP_T : CUBLAS_OP_N;
      p.op_b = flips & 2 ? CUBLAS_OP_T : CUBLAS_OP_N;
      p.a = p.upload_input(a), p.b = p.upload_input(b);
      OK(p.gemm());
      p.beta = 3;
      OK(p.gemm());
      CHECK(std::isnan(p.peek(p.c)));
      Floats c = p.read(p.c, 18);
      for (int j = 0; j < 3; j++) {
        for (int i = 0; i < 5; i++) {
          float sum = 0;
          for (int l = 0; l < 11; l++) sum += a[p.op_a ? l + 12 * i : i + 12 * l] * b[p.op_b ? j + 12 * l : l + 12 * j];
          CHECK(c[i + 6 * j] == 8 * sum);
        }
        CHECK(std::isnan(c[5 + 6 * j]));
      }
    }
  }
}

CASE(a_leading_dimension_covers_a_column, "the leading dimension of A is 5") {
  Product p;
  p.lda = 5;
  OK(p.gemm());
  p.op_a = CUBLAS_OP_T;
  CHECK(p.gemm() == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(matrices_lie_in_device_memory, "C (leading dimension 7)") {
  Product p;
  p.ldc = 7;
  CHECK(p.gemm() == CUBLAS_STATUS_EXECUTION_FAILED);
  Floats host(19);
  p.c = reinterpret_cast<CUdeviceptr>(host.data());
  CHECK(p.gemm() == CUBLAS_STATUS_EXECUTION_FAILED);
  p.c = p.a;
  CHECK(p.gemm() == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(types_must_go_together, "do not go together") {
  Product p;
  p.input = CUDA_R_16BF, p.output = CUDA_R_16F;
  CHECK(p.gemm() == CUBLAS_STATUS_NOT_SUPPORTED);
}

CASE(a_handle_needs_its_context, "not current on this thread") {
  Product p;
  std::thread([&] { CHECK(p.gemm() == CUBLAS_STATUS_EXECUTION_FAILED); }).join();
}

CASE(the_workspace_is_used_until_the_stream_is_set, "not aligned to 256") {
  Product p;
  CUdeviceptr workspace = p.upload(Floats(64));
  CHECK(cublasSetWorkspace(p.handle, at(workspace + 16), 16) == CUBLAS_STATUS_INVALID_VALUE);
  for (bool reset : {true, false}) {
    OK(cublasSetWorkspace(p.handle, at(workspace), 256));
    if (reset) OK(cublasSetStream(p.handle, p.stream));
    OK(p.gemm());
    CHECK((p.read(workspace, 1)[0] == 0) == reset);
  }
}

CASE(tf32_loses_precision, "") {
  Product p;
  p.m = p.n = p.k = p.alpha = 1;
  p.a = p.upload({1 + 0x1p-15f}), p.b = p.upload({1});
  OK(p.gemm());
  CHECK(p.read(p.c, 1)[0] > 1);
  OK(cublasSetMathMode(p.handle, CUBLAS_TF32_TENSOR_OP_MATH));
  OK(p.gemm());
  CHECK(p.read(p.c, 1)[0] == 1);
}
