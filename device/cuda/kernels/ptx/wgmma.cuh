// Hopper's asynchronous products. A warpgroup multiplies 64 rows, of which its warp w has 16w to 16w+15. Each
// 8 columns of a warp's sums are 4 registers, laid out as those of mma_f16. A descriptor is from describe_rows.
//
// The order is wgmma_begin, the products, wgmma_commit and wgmma_wait. Until the wait nothing else may touch their registers, or write their shared memory.
#pragma once

// Only sm_90a has these instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Lets products read what this thread has written to shared memory, once a barrier has followed.
__device__ __forceinline__ void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the N newest groups.
template <int N>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
}

// Keeps the compiler from moving any use of these registers past this point.
template <int N>
__device__ __forceinline__ void hold_registers(float (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(r[i])::"memory");
}

template <int N>
__device__ __forceinline__ void hold_registers(uint32_t (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])::"memory");
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define OPERANDS_0_TO_63 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_64_TO_127 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA_256(type)                                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" OPERANDS_0_TO_63 ", " OPERANDS_64_TO_127 \
               "}, %128, %129, 1, 1, 1, 0, 0;"                                                                  \
               : SUMS_64(0), SUMS_64(64)                                                                        \
               : "l"(a), "l"(b))

// Adds to d the product of 64 rows and 256 rows of 16 inputs, which are float16 or bfloat16.
template <bool BF16>
__device__ __forceinline__ void wgmma_256(float (&d)[128], uint64_t a, uint64_t b) {
  if constexpr (BF16) {
    WGMMA_256("bf16");
  } else {
    WGMMA_256("f16");
  }
}

// Sets d to the product of 64 rows and 128 rows of 32 E4M3 inputs, or adds that to it.
__device__ __forceinline__ void wgmma_128_e4m3(float (&d)[64], uint64_t a, uint64_t b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" OPERANDS_0_TO_63 "}, %64, %65, adds, 1, 1; }"
               : SUMS_64(0)
               : "l"(a), "l"(b), "r"((int)adds));
}

// The same for 16 float16 inputs, with a laid out as that of mma_f16. If Transposed, b has a row for each input.
template <bool Transposed>
__device__ __forceinline__ void wgmma_128_f16(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %69, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" OPERANDS_0_TO_63 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70; }"
               : SUMS_64(0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)Transposed));
}
