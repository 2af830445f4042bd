//go:build cuda

// The driver's symbols, as jumps through pointers. A jump leaves arguments and
// result alone, so no signature is repeated here and cuda.h is not included.

#include <dlfcn.h>
#include <stdio.h>

enum { NOT_INITIALIZED = 3, NOT_SUPPORTED = 801 };

static int not_loaded(void) { return NOT_INITIALIZED; }
static int not_exported(void) { return NOT_SUPPORTED; }

// go-nvml links with --export-dynamic. Were these symbols visible, NCCL, cuBLAS
// and the driver itself would bind to them.
#define HIDDEN __attribute__((visibility("hidden")))

#if defined(__x86_64__)
#define JUMP(pointer) "jmp *" pointer "(%rip)"
#elif defined(__aarch64__)
#define JUMP(pointer) "adrp x16, " pointer "\nldr x16, [x16, :lo12:" pointer "]\nbr x16"
#else
#error "the CUDA build is for x86-64 and arm64"
#endif

#define CALL(name)                                                        \
  HIDDEN __attribute__((used)) void *target_##name = (void *)not_loaded;  \
  __asm__(".pushsection .text\n.balign 4\n.globl " #name "\n.hidden " #name \
          "\n.type " #name ", %function\n" #name ":\n" JUMP("target_" #name) "\n.popsection");
#include "calls.h"
#undef CALL

// cu calls this as the process starts, and exits if it fails.
HIDDEN int cuInit(unsigned flags) {
  (void)flags;
  return 0;
}

static void *find(void *library, const char *name, void *otherwise) {
  void *symbol = dlsym(library, name);
  return symbol ? symbol : otherwise;
}

// lockstep_load_driver returns the real cuInit's result, or -1 with the loader's message in why.
HIDDEN int lockstep_load_driver(char *why, size_t size) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  int (*init)(unsigned) = library ? (int (*)(unsigned))dlsym(library, "cuInit") : NULL;
  if (!init) {
    snprintf(why, size, "%s", dlerror());
    return -1;
  }
#define CALL(name) target_##name = find(library, #name, (void *)not_exported);
#include "calls.h"
  // The first version gives a MIG instance the UUID of its whole GPU.
  target_cuDeviceGetUuid = find(library, "cuDeviceGetUuid_v2", target_cuDeviceGetUuid);
  return init(0);
}
