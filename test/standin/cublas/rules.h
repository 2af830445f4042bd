// What the entry points of cuBLAS and cuBLASLt share: statuses, and the rules for matrices and workspaces.
#pragma once

#include <cublas_api.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "cublas/gemm.h"
#include "driver/service.h"

namespace standin {

inline int library_version() { return setting("LOCKSTEP_STANDIN_CUBLAS_VERSION", CUBLAS_VERSION); }

inline std::mutex library_mutex;

template <class Body>
cublasStatus_t api(const char* name, Body body) {
  std::lock_guard lock(library_mutex);
  try {
    body();
    return CUBLAS_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    report(name, refusal.why);
    return static_cast<cublasStatus_t>(refusal.code);
  }
}

// driver gives what the driver refuses a status of cuBLAS's.
template <class Call>
auto driver(cublasStatus_t status, Call call) {
  try {
    return call();
  } catch (const Refusal& refusal) {
    throw Refusal{status, refusal.why};
  }
}

inline size_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }

struct Operand {
  Matrix matrix;
  size_t bytes;
};

// operand checks a matrix that is rows x columns after op.
inline Operand operand(CUcontext context, const char* name, const void* data, cudaDataType type, cublasOperation_t op,
                       int rows, int columns, int leading) {
  REQUIRE(op == CUBLAS_OP_N || op == CUBLAS_OP_T || op == CUBLAS_OP_C, CUBLAS_STATUS_INVALID_VALUE, "operation %d", op);
  if (op != CUBLAS_OP_N) std::swap(rows, columns);
  REQUIRE(leading >= std::max(1, rows), CUBLAS_STATUS_INVALID_VALUE,
          "the leading dimension of %s is %d, and its columns have %d elements", name, leading, rows);
  Operand result = {{nullptr, type, 1, static_cast<size_t>(leading)}, 0};
  if (op != CUBLAS_OP_N) std::swap(result.matrix.row_step, result.matrix.column_step);
  if (!rows || !columns) return result;
  REQUIRE(reinterpret_cast<uintptr_t>(data) % size_of(type) == 0, CUBLAS_STATUS_INVALID_VALUE, "%s is misaligned", name);
  result.bytes = (static_cast<size_t>(columns - 1) * leading + rows) * size_of(type);
  std::string what = format("%s (leading dimension %d)", name, leading);
  result.matrix.data =
      driver(CUBLAS_STATUS_EXECUTION_FAILED, [&] { return service::reach(context, data, result.bytes, what.c_str()); });
  return result;
}

// Strided matrices may interleave, so only the start of one inside a gapless other is certain.
inline bool overlap(const Operand& input, const Operand& c, int m) {
  bool gapless = c.matrix.column_step == static_cast<size_t>(m);
  return input.matrix.data == c.matrix.data ||
         (gapless && input.matrix.data > c.matrix.data && input.matrix.data < c.matrix.data + c.bytes);
}

// submit enqueues a product, which overwrites the start of its workspace.
inline void submit(CUcontext context, CUstream stream, const char* name, const Gemm& gemm, void* workspace, size_t bytes) {
  driver(CUBLAS_STATUS_EXECUTION_FAILED, [&] {
    char* scratch = bytes ? service::reach(context, workspace, bytes, "the workspace") : nullptr;
    auto step = [=] {
      if (scratch) memset(scratch, kPoison, std::min<size_t>(bytes, 4096));
      gemm.run();
      return true;
    };
    service::submit(context, stream, {name, step});
  });
}

}  // namespace standin
