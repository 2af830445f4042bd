// cuBLAS's entry points, with the argument rules of its manual. Matrices are column-major.
#include <cublas_api.h>

#include <set>

#include "cublas/rules.h"

using namespace standin;

struct cublasContext {
  CUcontext context;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

namespace {

std::set<cublasHandle_t> handles;

cublasContext& live(cublasHandle_t handle) {
  REQUIRE(handles.count(handle), CUBLAS_STATUS_NOT_INITIALIZED, "not a live handle");
  return *handle;
}

// The rows of cublasGemmEx's table of types that compute in float32.
void check_types(cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t compute) {
  bool plain = compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC;
  if (!plain && compute != CUBLAS_COMPUTE_32F_FAST_TF32) {
    die("cublasGemmEx", format("compute type %d is not implemented", compute));
  }
  bool input = a == CUDA_R_32F || (plain && (a == CUDA_R_16F || a == CUDA_R_16BF));
  REQUIRE(input && b == a && (c == a || c == CUDA_R_32F), CUBLAS_STATUS_NOT_SUPPORTED,
          "types %d, %d and %d do not go together", a, b, c);
}

}  // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  return api(__func__, [&] {
    CUcontext context = service::current_context();
    REQUIRE(handle && context, CUBLAS_STATUS_NOT_INITIALIZED, "no context is current on this thread");
    driver(CUBLAS_STATUS_NOT_INITIALIZED, [&] { service::allocating(context); });
    *handle = new cublasContext{context};
    handles.insert(*handle);
  });
}

// It synchronizes the device. The handle's address is never reused.
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  cublasStatus_t status = api(__func__, [&] { handles.erase(&live(handle)); });
  if (status == CUBLAS_STATUS_SUCCESS) cuCtxSynchronize();
  return status;
}

cublasStatus_t cublasGetVersion_v2(cublasHandle_t, int* version) {
  if (!version) return CUBLAS_STATUS_INVALID_VALUE;
  *version = library_version();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  if (!value || type > PATCH_LEVEL) return CUBLAS_STATUS_INVALID_VALUE;
  int version = library_version();
  *value = type == MAJOR_VERSION ? version / 10000 : type == MINOR_VERSION ? version / 100 % 100 : version % 100;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
    default: return "<unknown>";
  }
}

const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

// It "unconditionally resets the cuBLAS library workspace back to the default workspace pool".
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return api(__func__, [&] {
    live(handle).stream = stream;
    handle->workspace_bytes = 0;
  });
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  return api(__func__, [&] {
    REQUIRE(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, CUBLAS_STATUS_INVALID_VALUE,
            "the workspace is not aligned to 256 bytes");
    live(handle).workspace = workspace;
    handle->workspace_bytes = bytes;
  });
}

cublasStatus_t cublasSetSmCountTarget(cublasHandle_t handle, int multiprocessors) {
  return api(__func__, [&] {
    live(handle);
    REQUIRE(multiprocessors >= 0, CUBLAS_STATUS_INVALID_VALUE, "%d multiprocessors", multiprocessors);
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return api(__func__, [&] {
    int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    REQUIRE(base >= 0 && base <= CUBLAS_TF32_TENSOR_OP_MATH, CUBLAS_STATUS_INVALID_VALUE, "math mode %d", mode);
    live(handle).math = static_cast<cublasMath_t>(base);
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* a_data, cudaDataType a_type, int lda, const void* b_data,
                            cudaDataType b_type, int ldb, const void* beta, void* c_data, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return api(__func__, [&] {
    CUcontext context = live(handle).context;
    REQUIRE(context == service::current_context(), CUBLAS_STATUS_EXECUTION_FAILED,
            "the handle's context is not current on this thread");
    REQUIRE(m >= 0 && n >= 0 && k >= 0 && alpha && beta, CUBLAS_STATUS_INVALID_VALUE, "m %d, n %d, k %d", m, n, k);
    REQUIRE((algorithm >= CUBLAS_GEMM_DEFAULT && algorithm <= CUBLAS_GEMM_ALGO23) ||
                (algorithm >= CUBLAS_GEMM_DEFAULT_TENSOR_OP && algorithm <= CUBLAS_GEMM_ALGO15_TENSOR_OP),
            CUBLAS_STATUS_INVALID_VALUE, "algorithm %d", algorithm);
    check_types(a_type, b_type, c_type, compute);
    Operand a = operand(context, "A", a_data, a_type, op_a, m, k, lda);
    Operand b = operand(context, "B", b_data, b_type, op_b, k, n, ldb);
    Operand c = operand(context, "C", c_data, c_type, CUBLAS_OP_N, m, n, ldc);
    if (!m || !n) return;
    REQUIRE(!overlap(a, c, m) && !overlap(b, c, m), CUBLAS_STATUS_INVALID_VALUE, "C overlaps an input");

    bool tf32 = a_type == CUDA_R_32F && (compute == CUBLAS_COMPUTE_32F_FAST_TF32 ||
                                         (compute == CUBLAS_COMPUTE_32F && handle->math == CUBLAS_TF32_TENSOR_OP_MATH));
    Gemm gemm = {a.matrix, b.matrix, c.matrix, m, n, k, *static_cast<const float*>(alpha),
                 *static_cast<const float*>(beta), tf32};
    submit(context, handle->stream, "cublasGemmEx", gemm, handle->workspace, handle->workspace_bytes);
  });
}

// The matrices of C "must not overlap". Those that interleave, within a leading dimension, do not.
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n,
                                          int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                          long long a_step, const void* b, cudaDataType b_type, int ldb, long long b_step,
                                          const void* beta, void* c, cudaDataType c_type, int ldc, long long c_step, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  cublasStatus_t status = api(__func__, [&] {
    bool apart = c_step >= (n - 1LL) * ldc + m || (c_step >= m && (count - 1) * c_step + m <= ldc);
    REQUIRE(count >= 0 && (count <= 1 || apart), CUBLAS_STATUS_INVALID_VALUE, "%d matrices of C overlap", count);
  });
  for (int i = 0; i < count && status == CUBLAS_STATUS_SUCCESS; i++) {
    status = cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, static_cast<const char*>(a) + i * a_step * size_of(a_type), a_type,
                          lda, static_cast<const char*>(b) + i * b_step * size_of(b_type), b_type, ldb, beta,
                          static_cast<char*>(c) + i * c_step * size_of(c_type), c_type, ldc, compute, algorithm);
  }
  return status;
}
