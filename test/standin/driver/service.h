// What the driver offers to the cuBLAS and NCCL stand-ins. A call that breaks a rule throws a
// Refusal that holds a CUresult.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>

#include "common/report.h"

namespace standin {

// Mark is a point in a stream: it is reached when that many items of work are done.
struct Mark {
  std::shared_ptr<CUstream_st> stream;
  uint64_t count = 0;
};

// Work is one item of a stream. A graph pushes a fresh copy at each launch.
struct Work {
  std::string name;
  // step runs on the engine's thread, again and again until it returns true. It must not block.
  // A bad access in it is a fault, which ruins the context.
  std::function<bool()> step;
  // wanted, if set, says that another rank is waiting for this work.
  std::function<bool()> wanted = nullptr;
  // Work with the same chain runs in the order of its pushes, whatever its streams.
  std::shared_ptr<Mark> chain = nullptr;
  // graph_token is held by graphs, and not by streams.
  std::shared_ptr<void> graph_token = nullptr;
};

namespace service {

// current_context is that of the calling thread, or null.
CUcontext current_context();
int gpu_of(CUcontext context);

// sees says whether CUDA_VISIBLE_DEVICES leaves this process a GPU.
bool sees(int gpu);

// allocating stands for a library's own cuMemAlloc, which a capture may prohibit.
void allocating(CUcontext context);

// reach checks that [pointer, pointer+bytes) lies in one allocation that the context's GPU can
// use, and gives the address at which Work finds it.
char* reach(CUcontext context, const void* pointer, size_t bytes, const char* what);

// capture_id identifies the capture that a stream of the context is in, or is 0.
uint64_t capture_id(CUcontext context, CUstream stream);
void submit(CUcontext context, CUstream stream, Work work);

// flush asks for the work of a chain to be run, and says whether it has been.
bool flush(const Mark& chain);

}  // namespace service
}  // namespace standin
