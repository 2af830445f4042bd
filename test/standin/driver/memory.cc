#include "driver/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace standin {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 256;  // all that cuMemAlloc promises
constexpr size_t kGuard = 1 << 20;
constexpr size_t kArena = size_t{2} << 40;
constexpr size_t kPoisonBytes = 4 << 20;
constexpr size_t kTrap = size_t{1} << 32;

// The arena's first half is device pointers, and its second their bytes. No address is reused.
std::atomic<uintptr_t> arena;
size_t arena_used = 2 * kTrap;
auto& allocations = *new std::map<uintptr_t, Allocation>;

uintptr_t round_up(uintptr_t n, size_t unit) { return (n + unit - 1) / unit * unit; }
uintptr_t round_down(uintptr_t n, size_t unit) { return n / unit * unit; }

uintptr_t map(uintptr_t at, size_t bytes, int access, int file = -1) {
  int flags = MAP_PRIVATE | MAP_NORESERVE | (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
  void* mapped = mmap(reinterpret_cast<void*>(at), bytes, access, flags, file, 0);
  if (mapped == MAP_FAILED) die("mmap", strerror(errno));
  return reinterpret_cast<uintptr_t>(mapped);
}

// Private mappings of one small file read as poison, and cost memory only where written.
void map_poison(uintptr_t at, size_t bytes) {
  static const int file = [] {
    int fd = memfd_create("standin-poison", MFD_CLOEXEC);
    std::vector<unsigned char> poison(kPoisonBytes, kPoison);
    if (write(fd, poison.data(), kPoisonBytes) != kPoisonBytes) die("memfd", strerror(errno));
    return fd;
  }();
  for (size_t i = 0; i < bytes; i += kPoisonBytes) {
    map(at + i, std::min(kPoisonBytes, bytes - i), PROT_READ | PROT_WRITE, file);
  }
}

uintptr_t arena_start() {
  if (!arena) arena = map(0, 2 * kArena, PROT_NONE);
  return arena;
}

uintptr_t bytes_of(const Allocation& a) { return a.start + (a.kind == Allocation::kDevice ? kArena : 0); }

// An allocation ends as near to its guard page as its alignment lets it.
uintptr_t allocate(Allocation::Kind kind, size_t bytes) {
  CUctx_st& context = current();
  forbid_unsafe_call();
  REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  size_t padded = round_up(bytes, kAlignment), mapped = round_up(bytes, kPage);
  if (kind == Allocation::kDevice) {
    size_t free = gpu_memory() - context.allocated;
    REQUIRE(bytes <= free, CUDA_ERROR_OUT_OF_MEMORY, "%zu bytes are wanted and %zu are free", bytes, free);
    context.allocated += padded;
  }
  REQUIRE(bytes < kArena && arena_used + mapped + kGuard < kArena, CUDA_ERROR_OUT_OF_MEMORY, "out of addresses");
  uintptr_t pages = arena_start() + kArena + arena_used;
  arena_used += mapped + kGuard;
  map_poison(pages, mapped);
  uintptr_t start = pages + mapped - padded - (kind == Allocation::kDevice ? kArena : 0);
  allocations[start] = {kind, &context, start, bytes};
  return start;
}

void discard(Allocation a) {
  allocations.erase(a.start);
  if (a.kind == Allocation::kDevice) a.context->allocated -= round_up(a.bytes, kAlignment);
  if (a.kind != Allocation::kRegistered) map(round_down(bytes_of(a), kPage), round_up(a.bytes, kPage), PROT_NONE);
}

// Freeing waits for the device, so it hangs behind a collective that never ends.
void release(Lock& lock, Allocation::Kind kind, uintptr_t start) {
  forbid_unsafe_call();
  drain(lock, current());
  if (!start && kind != Allocation::kRegistered) return;
  auto found = allocations.find(start);
  REQUIRE(found != allocations.end() && found->second.kind == kind,
          kind == Allocation::kRegistered ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED : CUDA_ERROR_INVALID_VALUE,
          "%#lx is not the start of a live allocation of this kind", start);
  discard(found->second);
}

const Allocation* allocation_near(uintptr_t address) {
  auto next = allocations.upper_bound(address + kGuard / 2);
  if (next == allocations.begin()) return nullptr;
  const Allocation& a = std::prev(next)->second;
  return address < a.start + a.bytes + kGuard / 2 ? &a : nullptr;
}

bool usable(CUctx_st& context, const Allocation& a) {
  return a.kind != Allocation::kDevice || a.context == &context || context.peers.count(a.context);
}

}  // namespace

const Allocation* allocation_at(uintptr_t address) {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const Allocation& a = std::prev(next)->second;
  return address - a.start < a.bytes ? &a : nullptr;
}

char* span(uintptr_t address, size_t bytes, const char* what) {
  const Allocation* a = allocation_at(address);
  REQUIRE(a, CUDA_ERROR_INVALID_VALUE, "%s, %#lx, is not in device or pinned memory", what, address);
  size_t offset = address - a->start;
  REQUIRE(bytes <= a->bytes - offset, CUDA_ERROR_INVALID_VALUE,
          "%s, %zu bytes at offset %zu, overruns its allocation of %zu", what, bytes, offset, a->bytes);
  return reinterpret_cast<char*>(bytes_of(*a) + offset);
}

char* service::reach(CUcontext context, const void* pointer, size_t bytes, const char* what) {
  Lock lock(driver_mutex());
  auto address = reinterpret_cast<uintptr_t>(pointer);
  char* found = span(address, bytes, what);
  REQUIRE(usable(*context, *allocation_at(address)), CUDA_ERROR_INVALID_VALUE, "%s is on another GPU", what);
  return found;
}

uintptr_t kernel_view(CUctx_st& context, uintptr_t pointer) {
  if (!is_device_address(reinterpret_cast<void*>(pointer))) {
    return !pointer || allocation_at(pointer) ? pointer : arena_start() + kArena + kTrap;
  }
  const Allocation* a = allocation_near(pointer);
  return a && !usable(context, *a) ? pointer : pointer + kArena;
}

Margins margins_of(const Allocation& a) {
  auto* start = reinterpret_cast<const unsigned char*>(bytes_of(a));
  return {start, start + a.bytes};
}

bool Margins::intact() const {
  static const std::vector<unsigned char>& poison = *new std::vector<unsigned char>(kPage, kPoison);
  size_t before = reinterpret_cast<uintptr_t>(start) % kPage, after = -reinterpret_cast<uintptr_t>(end) % kPage;
  return !memcmp(start - before, poison.data(), before) && !memcmp(end, poison.data(), after);
}

void zero(char* bytes, size_t count) {
  auto start = reinterpret_cast<uintptr_t>(bytes);
  if (count < kPoisonBytes) {
    memset(bytes, 0, count);
    return;
  }
  uintptr_t first = round_up(start + 1, kPage), last = round_down(start + count, kPage);
  memset(bytes, 0, first - start);  // faults if the memory has been freed
  map(first, last - first, PROT_READ | PROT_WRITE);
  memset(reinterpret_cast<char*>(last), 0, start + count - last);
}

bool is_device_address(const void* address) { return arena && reinterpret_cast<uintptr_t>(address) - arena < kArena; }

bool is_backing_address(const void* address) { return is_device_address(static_cast<const char*>(address) - kArena); }

std::string describe_address(const void* where) {
  auto address = reinterpret_cast<uintptr_t>(where);
  if (is_device_address(where)) return "memory of another GPU, or a pointer that did not arrive as a pointer argument";
  size_t offset = address - arena_start() - kArena;
  if (offset >= kArena) return format("%p, which is outside device and shared memory", where);
  if (offset < 2 * kTrap) return "pageable host memory";
  const Allocation* a = allocation_near(address - kArena);
  if (!a) a = allocation_near(address);
  if (!a) return "freed or unallocated memory";
  return format("offset %ld of an allocation of %zu bytes", static_cast<long>(address - bytes_of(*a)), a->bytes);
}

void free_all(CUctx_st& context) {
  for (auto& [start, a] : std::map(allocations)) {
    if (a.context == &context) discard(a);
  }
}

}  // namespace standin

using namespace standin;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return api(__func__, [&] {
    out(free) = gpu_memory() - current().allocated;
    out(total) = gpu_memory();
  });
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return api(__func__, [&] { out(pointer) = allocate(Allocation::kDevice, bytes); });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return api(__func__, [&](Lock& lock) { release(lock, Allocation::kDevice, pointer); });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return api(__func__, [&] {
    REQUIRE(flags < 8, CUDA_ERROR_INVALID_VALUE, "unknown flags %#x", flags);
    out(pointer) = reinterpret_cast<void*>(allocate(Allocation::kPinned, bytes));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) { return cuMemHostAlloc(pointer, bytes, 0); }

CUresult cuMemFreeHost(void* pointer) {
  return api(__func__, [&](Lock& lock) { release(lock, Allocation::kPinned, reinterpret_cast<uintptr_t>(pointer)); });
}

CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return api(__func__, [&] {
    auto start = reinterpret_cast<uintptr_t>(pointer);
    forbid_unsafe_call();
    REQUIRE(start && bytes && flags < 16 && !is_device_address(pointer), CUDA_ERROR_INVALID_VALUE, "bad arguments");
    REQUIRE(!allocation_at(start) && allocations.lower_bound(start) == allocations.lower_bound(start + bytes),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "part of the range is pinned already");
    allocations[start] = {Allocation::kRegistered, &current(), start, bytes};
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  auto start = reinterpret_cast<uintptr_t>(pointer);
  return api(__func__, [&](Lock& lock) { release(lock, Allocation::kRegistered, start); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* device, void* host, unsigned flags) {
  return api(__func__, [&] {
    current();
    const Allocation* a = allocation_at(reinterpret_cast<uintptr_t>(host));
    REQUIRE(!flags && a && a->kind != Allocation::kDevice, CUDA_ERROR_INVALID_VALUE, "%p is not pinned", host);
    out(device) = reinterpret_cast<uintptr_t>(host);
  });
}
