// cublasLtMatmul on E4M3 matrices.
#include <cublasLt.h>
#include <cuda_fp8.h>

#include "harness.h"

namespace {

constexpr int32_t kScalar = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
constexpr int32_t kOuter = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
constexpr int32_t kVector128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
constexpr int32_t kBlock128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;

// Product is a 132 x 144 matrix times a 144 x 8 one, so m and k each end in a short block.
struct Product : Gpu {
  cublasLtHandle_t handle;
  cublasOperation_t op_a = CUBLAS_OP_T;
  int m = 132, n = 8, k = 144, lda = 160;
  int32_t a_mode = kScalar, b_mode = kScalar;
  uint32_t promised = 16;
  float alpha = 2, beta = 0;
  std::vector<__nv_fp8_e4m3> a_codes = codes(132 * 160, 7), b_codes = codes(8 * 144, 11);
  CUdeviceptr a = upload(a_codes), b = upload(b_codes), d = alloc(132 * 8 + 4), a_scales = 0, b_scales = 0;
  CUdeviceptr workspace = upload(Floats(128));
  size_t workspace_bytes = 256;
  int found = 0;

  Product() { OK(cublasLtCreate(&handle)); }

  // codes holds every one but NaN.
  static std::vector<__nv_fp8_e4m3> codes(int count, int step) {
    std::vector<__nv_fp8_e4m3> result(count);
    for (int i = 0; i < count; i++) result[i].__x = i * step % 127 | (i % 3 == 0) << 7;
    return result;
  }

  void use(int32_t for_a, const Floats& of_a, int32_t for_b, const Floats& of_b) {
    a_mode = for_a, a_scales = upload(of_a);
    b_mode = for_b, b_scales = upload(of_b);
  }

  cublasStatus_t run() {
    cublasLtMatmulDescOpaque_t how;
    OK(cublasLtMatmulDescInit(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    OK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_TRANSA, &op_a, 4));
    OK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &a_scales, 8));
    OK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &b_scales, 8));
    if (a_mode != kScalar) {
      if (auto status = cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &a_mode, 4)) return status;
      OK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &b_mode, 4));
    }
    cublasLtMatrixLayoutOpaque_t a_layout, b_layout, d_layout;
    OK(cublasLtMatrixLayoutInit(&a_layout, CUDA_R_8F_E4M3, k, m, lda));
    OK(cublasLtMatrixLayoutInit(&b_layout, CUDA_R_8F_E4M3, k, n, 144));
    OK(cublasLtMatrixLayoutInit(&d_layout, CUDA_R_32F, m, n, 132));
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t allowed = 256;
    OK(cublasLtMatmulPreferenceInit(&preference));
    OK(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &allowed, 8));
    for (auto which : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      OK(cublasLtMatmulPreferenceSetAttribute(&preference, which, &promised, 4));
    }
    cublasLtMatmulHeuristicResult_t best;
    auto status = cublasLtMatmulAlgoGetHeuristic(handle, &how, &a_layout, &b_layout, &d_layout, &d_layout, &preference, 1,
                                                 &best, &found);
    if (status || !found) return status;
    return cublasLtMatmul(handle, &how, &alpha, at(a), &a_layout, at(b), &b_layout, &beta, at(d), &d_layout, at(d), &d_layout,
                          &best.algo, at(workspace), workspace_bytes, stream);
  }

  // expect compares d with the product whose term l of element (i, j) is scaled so.
  void expect(const std::function<double(int i, int j, int l)>& scale) {
    Floats got = read(d, m * n);
    for (int j = 0; j < n; j++) {
      for (int i = 0; i < m; i++) {
        double sum = 0, size = 0;
        for (int l = 0; l < k; l++) {
          double term = alpha * scale(i, j, l) * float(a_codes[i * lda + l]) * float(b_codes[j * 144 + l]);
          sum += term, size += std::abs(term);
        }
        CHECK(std::abs(got[i + m * j] - sum) <= 1e-6 * size);
      }
    }
  }
};

Floats counting(int count) {
  Floats values(count);
  for (int i = 0; i < count; i++) values[i] = i + 2;
  return values;
}

}  // namespace

CASE(lt_scales_have_the_layouts_of_the_manual, "") {
  Product p;
  OK(p.run());
  p.expect([](int, int, int) { return 1; });
  p.use(kScalar, {3}, kScalar, {5});
  OK(p.run());
  p.expect([](int, int, int) { return 15; });
  p.use(kOuter, counting(132), kOuter, counting(8));
  OK(p.run());
  p.expect([](int i, int j, int) { return (i + 2) * (j + 2); });
  p.use(kBlock128, {2, 3, NAN, NAN, 5, 7, NAN, NAN}, kVector128, counting(16));
  OK(p.run());
  p.expect([](int i, int j, int l) { return (i < 128 ? 2 + l / 128 : 5 + l / 128 * 2) * (l / 128 * 8 + j + 2); });
}

CASE(lt_scales_lie_in_device_memory, "the scales of A") {
  Product p;
  p.use(kBlock128, counting(4), kVector128, counting(16));
  CHECK(p.run() == CUBLAS_STATUS_EXECUTION_FAILED);
}

CASE(lt_needs_the_tn_layout, "the TN layout") {
  Product p;
  p.op_a = CUBLAS_OP_N;
  CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
}

CASE(lt_needs_multiples_of_16_bytes, "not multiples of 16 bytes") {
  for (int Product::*extent : {&Product::m, &Product::k, &Product::lda}) {
    Product p;
    p.*extent -= 2;
    CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  }
}

CASE(lt_holds_the_caller_to_its_alignment, "that the heuristic was promised") {
  Product p;
  p.d += 16;
  OK(p.run());
  for (uint32_t promised : {8, 256}) {
    p.promised = promised;
    CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  }
}

CASE(lt_block_scales_have_their_own_rules, "must be multiples of 4") {
  Product p;
  p.use(kBlock128, counting(12), kBlock128, counting(16));
  CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  p.b_mode = kVector128, p.n = 7;
  CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  p.n = 8, p.a_scales += 4;
  CHECK(p.run() == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(lt_scale_modes_follow_the_gpu, "need compute capability 9.0") {
  Product p;
  setenv("LOCKSTEP_STANDIN_CAPABILITY", "86", 1);
  CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  for (const char* capability : {"89", "100"}) {
    setenv("LOCKSTEP_STANDIN_CAPABILITY", capability, 1);
    p.use(kScalar, {1}, kScalar, {1});
    OK(p.run());
    p.use(kOuter, counting(132), kOuter, counting(8));
    CHECK(p.run() == CUBLAS_STATUS_NOT_SUPPORTED);
  }
}

CASE(lt_scale_modes_follow_the_version, "need cuBLAS 12.9") {
  Product p;
  p.use(kOuter, counting(132), kOuter, counting(8));
  for (const char* version : {"120400", "120800"}) {
    setenv("LOCKSTEP_STANDIN_CUBLAS_VERSION", version, 1);
    CHECK(p.run() == CUBLAS_STATUS_INVALID_VALUE);
  }
}

CASE(lt_may_find_no_algorithm, "") {
  Product p;
  setenv("LOCKSTEP_STANDIN_LT_SCALE_MODES", "0", 1);
  OK(p.run());
  CHECK(p.found == 0);
}

CASE(lt_uses_the_workspace_that_it_was_allowed, "smaller than the algorithm needs") {
  Product p;
  OK(p.run());
  CHECK(std::isnan(p.read(p.workspace, 1)[0]));
  p.workspace_bytes = 128;
  CHECK(p.run() == CUBLAS_STATUS_INVALID_VALUE);
  p.workspace_bytes = 256, p.workspace += 16;
  CHECK(p.run() == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(lt_checks_its_descriptors, "has 4 bytes, not 8") {
  cublasLtMatmulDescOpaque_t how = {};
  int64_t op = CUBLAS_OP_T;
  CHECK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_TRANSA, &op, 4) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(cublasLtMatmulDescInit_internal(&how, 8, CUBLAS_COMPUTE_32F, CUDA_R_32F) == CUBLAS_STATUS_ALLOC_FAILED);
  OK(cublasLtMatmulDescInit(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  CHECK(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_TRANSA, &op, 8) == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(lt_replays_with_the_scales_of_the_day, "") {
  Product p;
  p.use(kScalar, {3}, kScalar, {5});
  CUgraphExec graph = p.capture([&] { OK(p.run()); });
  float scale = 7;
  OK(cuMemcpyHtoDAsync(p.b_scales, &scale, 4, p.stream));
  OK(cuGraphLaunch(graph, p.stream));
  p.expect([](int, int, int) { return 21; });
}

CASE(lt_handles_are_not_made_in_a_capture, "cublasLtCreate") {
  Gpu gpu;
  cublasLtHandle_t handle;
  OK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  CHECK(cublasLtCreate(&handle) == CUBLAS_STATUS_NOT_INITIALIZED);
}
