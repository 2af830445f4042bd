// What a kernel compiled for the CPU and the driver know of each other.
#pragma once

#include <cstddef>
#include <cstdint>

// For the stand-in's own code, where the kernels are compiled with checks.
#define STANDIN_UNCHECKED __attribute__((no_sanitize("alignment", "bounds", "thread")))

namespace standin::simt {

struct Dim {
  unsigned x, y, z;
};

struct Range {
  unsigned char* start;
  size_t bytes;
};

struct Parameter {
  int bytes;
  bool pointer;
};

struct Kernel {
  void (*call)(const uint64_t* arguments);
  Range (*static_shared)();
  const Parameter* parameters;
  int count;
};

// Position is that of the running thread.
struct Position {
  Dim thread, block, block_size, grid_size;
  unsigned lane;
};
extern Position position;
int thread_number();  // within its block

// A site is the source line of a call. Barriers at different sites are different barriers.
using Site = int;

// barrier waits for the block's other live threads, and counts the true and the false predicates.
struct Votes {
  int yes, no;
};
Votes barrier(Site site, bool predicate);

// A WarpOp happens once, when the lanes of a mask have all come to it. lanes[i] is what lane i
// passed to converge, for each i in present.
struct WarpOp {
  const char* name;
  bool aligned;  // PTX's .aligned: all 32 lanes, at one site
  void (*apply)(void* const* lanes, uint32_t present);
};
void converge(const WarpOp& op, uint32_t mask, Site site, void* mine);

void await_previous();

unsigned char* dynamic_shared();
// The dynamic shared memory starts at an address that is a multiple of 128, and of no more.
uint32_t shared_address(const void* pointer);
unsigned char* shared_at(uint32_t address);
bool is_shared(const void* pointer, size_t bytes);

// The running thread's asynchronous copies. A null source fills with zeros.
// landed is told of each as its wait finishes it.
void start_copy(void* to, const void* from);
void commit_copies();
void finish_copies(size_t groups_left, void (*landed)(void* to));

// For races.h. code is the address of the instruction after the access.
void note_access(const void* pointer, size_t bytes, bool writes, const void* code);
void note_warp_sync();
void note_fence();

enum class Fault { kMisaligned, kAddress, kTrap };
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(Fault fault, const char* pattern, ...);

}  // namespace standin::simt
