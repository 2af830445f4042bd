// cuBLASLt's products of E4M3 and 16-bit matrices, with the rules of its header and manual. Matrices are column-major.
#include <cublasLt.h>

#include <set>

#include "common/gpus.h"
#include "cublas/rules.h"

using namespace standin;

struct cublasLtContext {
  CUcontext context;
};

namespace {

constexpr int kScalar = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
constexpr int kOuter = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
constexpr int kVector128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
constexpr int kBlock128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;

std::set<cublasLtHandle_t> handles;

// These four lie in the caller's opaque structs. The mark tells one that has been initialised.
struct Layout {
  static constexpr uint64_t kMark = 0x4c61796f7574;
  uint64_t mark = kMark;
  cudaDataType type;
  int rows, columns, leading;
};

struct Description {
  static constexpr uint64_t kMark = 0x44657363;
  uint64_t mark = kMark;
  cublasComputeType_t compute;
  cudaDataType scale_type;
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  const void *a_scales = nullptr, *b_scales = nullptr;
  int32_t a_mode = kScalar, b_mode = kScalar, multiprocessors = 0;
};

struct Preference {
  static constexpr uint64_t kMark = 0x50726566;
  uint64_t mark = kMark;
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};  // of A, B, C and D
};

// An algorithm needs all that its preference allowed. It suits only the types that it was found for.
struct Algorithm {
  static constexpr uint64_t kMark = 0x416c676f;
  static constexpr int kCount = 3;
  uint64_t mark = kMark;
  Preference needs;
  int number;
  cudaDataType input, output;
};

template <class T, class Opaque>
void initialize(Opaque* opaque, size_t size, const T& value) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  REQUIRE(opaque && size >= sizeof(Opaque), CUBLAS_STATUS_ALLOC_FAILED, "%zu bytes are too few for the descriptor", size);
  *reinterpret_cast<T*>(opaque) = value;
}

template <class T>
T& opened(const void* opaque) {
  T* value = static_cast<T*>(const_cast<void*>(opaque));
  REQUIRE(value && value->mark == T::kMark, CUBLAS_STATUS_INVALID_VALUE, "a descriptor is not initialised");
  return *value;
}

template <class T>
void assign(T& attribute, const void* value, size_t size) {
  REQUIRE(value && size == sizeof(T), CUBLAS_STATUS_INVALID_VALUE, "the attribute has %zu bytes, not %zu", sizeof(T), size);
  memcpy(&attribute, value, size);
}

CUcontext context_of(cublasLtHandle_t handle) {
  REQUIRE(handles.count(handle), CUBLAS_STATUS_NOT_INITIALIZED, "not a live handle");
  REQUIRE(handle->context == service::current_context(), CUBLAS_STATUS_EXECUTION_FAILED,
          "the handle's context is not current on this thread");
  return handle->context;
}

bool multiple(const void* pointer, size_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

int blocks_of(int count) { return (count + 127) / 128; }

// Problem is d = op(a) b, of m x k times k x n. Making one checks all that needs no matrix's address.
struct Problem {
  const Description& how;
  const Layout &a, &b, &c, &d;
  int m = a.columns, n = b.columns, k = a.rows;

  Problem(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a_layout, cublasLtMatrixLayout_t b_layout,
          cublasLtMatrixLayout_t c_layout, cublasLtMatrixLayout_t d_layout)
      : how(opened<Description>(description)),
        a(opened<Layout>(a_layout)),
        b(opened<Layout>(b_layout)),
        c(opened<Layout>(c_layout)),
        d(opened<Layout>(d_layout)) {
    if (a.type == CUDA_R_32F || b.type != a.type) die("cuBLASLt", "only equal inputs of 8 or 16 bits are implemented");
    bool fp8 = a.type == CUDA_R_8F_E4M3;
    REQUIRE(fp8 || d.type == a.type || d.type == CUDA_R_32F, CUBLAS_STATUS_NOT_SUPPORTED, "the types do not go together");
    REQUIRE(!fp8 || gpu_capability() >= 89, CUBLAS_STATUS_NOT_SUPPORTED, "FP8 needs compute capability 8.9");
    REQUIRE(how.op_a == CUBLAS_OP_T && how.op_b == CUBLAS_OP_N, CUBLAS_STATUS_NOT_SUPPORTED, "FP8 needs the TN layout");
    REQUIRE(how.compute == CUBLAS_COMPUTE_32F && how.scale_type == CUDA_R_32F && c.type == d.type &&
                (d.type == CUDA_R_32F || d.type == CUDA_R_16F || d.type == CUDA_R_16BF),
            CUBLAS_STATUS_NOT_SUPPORTED, "the types do not go together");
    REQUIRE(m > 0 && n > 0 && k > 0 && b.rows == k && c.rows == m && d.rows == m && c.columns == n && d.columns == n,
            CUBLAS_STATUS_INVALID_VALUE, "the extents do not go together");
    for (const Layout* l : {&a, &b, &c, &d}) {
      REQUIRE(l->rows * size_of(l->type) % 16 == 0 && l->leading * size_of(l->type) % 16 == 0, CUBLAS_STATUS_NOT_SUPPORTED,
              "columns of %d elements, %d apart, are not multiples of 16 bytes", l->rows, l->leading);
    }
    if (how.a_mode != kScalar || how.b_mode != kScalar) check_scale_modes();
  }

  bool suits(const Algorithm& algorithm) const { return algorithm.input == a.type && algorithm.output == d.type; }

  void check_scale_modes() const {
    bool outer = how.a_mode == kOuter && how.b_mode == kOuter;
    bool blocks = (how.a_mode == kVector128 && (how.b_mode == kVector128 || how.b_mode == kBlock128)) ||
                  (how.a_mode == kBlock128 && how.b_mode == kVector128);
    REQUIRE(outer || blocks, CUBLAS_STATUS_NOT_SUPPORTED, "scale modes %d and %d do not go together", how.a_mode, how.b_mode);
    REQUIRE(library_version() >= 120900, CUBLAS_STATUS_INVALID_VALUE, "these scale modes need cuBLAS 12.9");
    REQUIRE(gpu_capability() == 90, CUBLAS_STATUS_NOT_SUPPORTED, "these scale modes need compute capability 9.0");
    REQUIRE(how.a_scales && how.b_scales && multiple(how.a_scales, 16) && multiple(how.b_scales, 16),
            CUBLAS_STATUS_INVALID_VALUE, "the scales are missing, or not aligned to 16 bytes");
    REQUIRE(!blocks || (m % 4 == 0 && n % 4 == 0), CUBLAS_STATUS_NOT_SUPPORTED,
            "with block scales, m %d and n %d must be multiples of 4", m, n);
  }
};

// scales finds those of an input that has so many lines of k elements.
Scales scales(CUcontext context, const char* what, const void* data, int mode, int lines, int k) {
  Scales s;
  size_t count = 1;
  if (mode == kOuter) {
    s.line_step = 1;
    count = lines;
  } else if (mode == kVector128) {
    s = {nullptr, 1, 128, 1, static_cast<size_t>(lines)};
    count = s.element_step * blocks_of(k);
  } else if (mode == kBlock128) {
    s = {nullptr, 128, 128, static_cast<size_t>(blocks_of(k) + 3) / 4 * 4, 1};
    count = s.line_step * blocks_of(lines);
  }
  if (data) {
    s.data = reinterpret_cast<const float*>(
        driver(CUBLAS_STATUS_EXECUTION_FAILED, [&] { return service::reach(context, data, count * sizeof(float), what); }));
  }
  return s;
}

}  // namespace

size_t cublasLtGetVersion() { return library_version(); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return api(__func__, [&] {
    CUcontext context = service::current_context();
    REQUIRE(handle && context, CUBLAS_STATUS_NOT_INITIALIZED, "no context is current on this thread");
    driver(CUBLAS_STATUS_NOT_INITIALIZED, [&] { service::allocating(context); });
    *handle = new cublasLtContext{context};
    handles.insert(*handle);
  });
}

// It synchronizes the device. The handle's address is never reused.
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  cublasStatus_t status = api(__func__, [&] { REQUIRE(handles.erase(handle), CUBLAS_STATUS_NOT_INITIALIZED, "not a live handle"); });
  if (status == CUBLAS_STATUS_SUCCESS) cuCtxSynchronize();
  return status;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t size, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t leading) {
  return api(__func__, [&] {
    REQUIRE(rows <= INT_MAX && columns <= INT_MAX && leading <= INT_MAX, CUBLAS_STATUS_NOT_SUPPORTED, "an extent is too large");
    initialize(layout, size, Layout{Layout::kMark, type, int(rows), int(columns), int(leading)});
  });
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t description, size_t size, cublasComputeType_t compute,
                                               cudaDataType_t scale_type) {
  return api(__func__, [&] { initialize(description, size, Description{Description::kMark, compute, scale_type}); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  return api(__func__, [&] {
    Description& how = opened<Description>(description);
    switch (attribute) {
      case CUBLASLT_MATMUL_DESC_TRANSA: return assign(how.op_a, value, size);
      case CUBLASLT_MATMUL_DESC_TRANSB: return assign(how.op_b, value, size);
      case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET: return assign(how.multiprocessors, value, size);
      case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(how.a_scales, value, size);
      case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(how.b_scales, value, size);
      case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
      case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
        REQUIRE(library_version() >= 120800, CUBLAS_STATUS_INVALID_VALUE, "scale modes came with cuBLAS 12.8");
        return assign(attribute == CUBLASLT_MATMUL_DESC_A_SCALE_MODE ? how.a_mode : how.b_mode, value, size);
      default: die("cublasLtMatmulDescSetAttribute", format("attribute %d is not implemented", attribute));
    }
  });
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t size) {
  return api(__func__, [&] { initialize(preference, size, Preference{}); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t size) {
  return api(__func__, [&] {
    Preference& p = opened<Preference>(preference);
    switch (attribute) {
      case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(p.workspace, value, size);
      case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(p.reductions, value, size);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
        return assign(p.alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, size);
      default: die("cublasLtMatmulPreferenceSetAttribute", format("attribute %d is not implemented", attribute));
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  return api(__func__, [&] {
    context_of(handle);
    REQUIRE(wanted > 0 && results && found, CUBLAS_STATUS_INVALID_VALUE, "no room for an algorithm");
    *found = 0;
    Problem problem(description, a, b, c, d);
    const Preference& allowed = opened<Preference>(preference);
    for (uint32_t alignment : allowed.alignments) {
      REQUIRE(alignment >= 16, CUBLAS_STATUS_NOT_SUPPORTED, "FP8 needs matrices that are aligned to 16 bytes");
    }
    if (!(setting("LOCKSTEP_STANDIN_LT_SCALE_MODES", ~0u) >> problem.how.a_mode & 1)) return;
    for (int& i = *found; i < std::min(wanted, Algorithm::kCount); i++) {
      results[i] = {};
      initialize(&results[i].algo, sizeof results[i].algo, Algorithm{Algorithm::kMark, allowed, i, problem.a.type, problem.d.type});
      results[i].workspaceSize = allowed.workspace;
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
                                       cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulHeuristicResult_t* result) {
  bool suits = false;
  cublasStatus_t status = api(__func__, [&] {
    context_of(handle);
    suits = Problem(description, a, b, c, d).suits(opened<Algorithm>(algorithm));
    result->workspaceSize = opened<Algorithm>(algorithm).needs.workspace;
  });
  return status || suits ? status : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  return api(__func__, [&] {
    CUcontext context = context_of(handle);
    Problem p(description, a_layout, b_layout, c_layout, d_layout);
    if (!algorithm || c_data != d_data) die("cublasLtMatmul", "only a chosen algorithm, with C in D's place, is implemented");
    REQUIRE(p.suits(opened<Algorithm>(algorithm)), CUBLAS_STATUS_NOT_SUPPORTED, "the algorithm is for other types");
    const Preference& needs = opened<Algorithm>(algorithm).needs;
    REQUIRE(alpha && beta && p.c.leading == p.d.leading, CUBLAS_STATUS_INVALID_VALUE, "alpha or beta is null, or C differs from D");
    REQUIRE(multiple(workspace, 256), CUBLAS_STATUS_INVALID_VALUE, "the workspace is not aligned to 256 bytes");
    REQUIRE(workspace_bytes >= needs.workspace, CUBLAS_STATUS_INVALID_VALUE, "the workspace is smaller than the algorithm needs");
    const void* starts[] = {a_data, b_data, c_data, d_data};
    for (int i = 0; i < 4; i++) {
      REQUIRE(multiple(starts[i], needs.alignments[i]), CUBLAS_STATUS_NOT_SUPPORTED,
              "%c is not aligned to the %u bytes that the heuristic was promised", 'A' + i, needs.alignments[i]);
    }
    Operand a = operand(context, "A", a_data, p.a.type, CUBLAS_OP_T, p.m, p.k, p.a.leading);
    Operand b = operand(context, "B", b_data, p.b.type, CUBLAS_OP_N, p.k, p.n, p.b.leading);
    Operand d = operand(context, "D", d_data, p.d.type, CUBLAS_OP_N, p.m, p.n, p.d.leading);
    REQUIRE(!overlap(a, d, p.m) && !overlap(b, d, p.m), CUBLAS_STATUS_INVALID_VALUE, "D overlaps an input");

    Gemm gemm = {a.matrix, b.matrix, d.matrix, p.m, p.n, p.k, *static_cast<const float*>(alpha),
                 *static_cast<const float*>(beta), false};
    gemm.algorithm = opened<Algorithm>(algorithm).number;
    gemm.a_scales = scales(context, "the scales of A", p.how.a_scales, p.how.a_mode, p.m, p.k);
    gemm.b_scales = scales(context, "the scales of B", p.how.b_scales, p.how.b_mode, p.n, p.k);
    submit(context, stream, "cublasLtMatmul", gemm, workspace, workspace_bytes);
  });
}
