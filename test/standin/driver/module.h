// A module pairs each kernel of a real fatbin with the same source, compiled for the CPU.
#pragma once

#include "driver/fatbin.h"
#include "driver/state.h"
#include "simt/kernel.h"

struct CUfunc_st {
  std::string name;
  CUcontext context;
  standin::KernelFacts facts;
  const standin::simt::Kernel* kernel;
  int max_dynamic_shared;

  int max_threads() const;
};

namespace standin {

CUfunc_st& function_of(CUfunction handle);

}  // namespace standin
