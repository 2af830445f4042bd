// Turns a bad access or an endless loop in device work into a CUDA error, leaving every other
// signal to the host program.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>

namespace standin {

struct Outcome {
  bool done = false;
  CUresult fault = CUDA_SUCCESS;
  std::string why = {};
};

// start_without_signals starts a thread to which the host program's signals are never delivered.
void start_without_signals(void (*body)());
void catch_faults_on_this_thread();

// run_guarded calls step, on the thread that catches faults.
Outcome run_guarded(const std::function<bool()>& step);

// raise_fault abandons the step in progress, from any stack.
[[noreturn]] void raise_fault(CUresult code, std::string why);

}  // namespace standin
