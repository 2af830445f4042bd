// Reads, from what nvcc made, the facts about a kernel that a real driver enforces.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace standin {

struct KernelFacts {
  int max_threads = 0;  // from __launch_bounds__, or 0
  int registers = 0;
  int static_shared = 0;
  std::vector<int> argument_bytes;
};

// read_fatbin gives the kernels of the image's sm_90 code, or refuses the image.
std::map<std::string, KernelFacts> read_fatbin(const void* image);

}  // namespace standin
