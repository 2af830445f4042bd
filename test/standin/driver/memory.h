// Device and pinned memory.
//
// A device pointer is an address at which nothing is mapped, so the host cannot read it. Its
// bytes lie at a fixed distance from it, between guard pages, and only work is told where.
#pragma once

#include "driver/state.h"

namespace standin {

struct Allocation {
  enum Kind { kDevice, kPinned, kRegistered } kind;
  CUcontext context;
  uintptr_t start;
  size_t bytes;
};

// allocation_at gives the allocation that holds an address, or null.
const Allocation* allocation_at(uintptr_t address);

// span checks that a range lies in one allocation, and gives its bytes. Copies reach every GPU.
char* span(uintptr_t address, size_t bytes, const char* what);

// kernel_view gives what a kernel must use for a pointer argument: an address that faults, if
// the pointer is to pageable memory or to a GPU that is not a peer.
uintptr_t kernel_view(CUctx_st& context, uintptr_t pointer);

// Margins are the poisoned bytes between an allocation and its guard pages.
struct Margins {
  const unsigned char *start, *end;
  bool intact() const;
};
Margins margins_of(const Allocation& allocation);

// zero clears device memory without committing its whole pages.
void zero(char* bytes, size_t count);

bool is_device_address(const void* address);  // safe in a signal handler
bool is_backing_address(const void* address);  // one at which work finds device or pinned memory
std::string describe_address(const void* address);
void free_all(CUctx_st& context);

}  // namespace standin
