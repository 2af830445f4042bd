#include "simt/fibre.h"

#include <sys/mman.h>

#include "common/gpus.h"

asm(R"(
  .text
  .globl standin_switch_fibre
  .hidden standin_switch_fibre
  .type standin_switch_fibre, @function
standin_switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace standin::simt {

Fibre new_fibre(int index, void (*body)()) {
  constexpr size_t kStack = 132 << 10, kGuard = 64 << 10;
  constexpr int kSavedRegisters = 6;
  static char* tops[kMaxThreads];
  if (!tops[index]) {
    void* low = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (low == MAP_FAILED || mprotect(low, kGuard, PROT_NONE)) die("mmap", "no room for a thread's stack");
    // Staggered, or every stack would compete for the same cache sets.
    tops[index] = static_cast<char*>(low) + kStack - index % 16 * 256;
  }
  auto* top = reinterpret_cast<void**>(tops[index]);
  top[-1] = nullptr;  // body's return address
  top[-2] = reinterpret_cast<void*>(body);
  return top - 2 - kSavedRegisters;
}

}  // namespace standin::simt
