// The names of error codes. The build lists them from cuda.h.
#include <cuda.h>

CUresult cuGetErrorName(CUresult error, const char** name) {
  if (!name) return CUDA_ERROR_INVALID_VALUE;
  switch (error) {
#define ERROR(code) \
  case code: *name = #code; return CUDA_SUCCESS;
#include "errors.inc"
  }
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
