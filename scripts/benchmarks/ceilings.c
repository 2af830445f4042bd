// Prints as JSON what the permitted cores can do at best, with the instructions that this is compiled for:
// FLOP a second in float32, the same in bf16 and int8 dot products if there are any, and bytes a second read from memory.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

enum { LANES = __BIGGEST_ALIGNMENT__ / sizeof(float), CHAINS = LANES == 16 ? 24 : 12, STEPS = 1 << 21, TRIES = 8 };
typedef float vector __attribute__((vector_size(sizeof(float) * LANES)));

static const size_t BYTES = 1 << 30; // well past any cache
static volatile float one = 1, sink;
static vector *memory;
static int streams;

// Runs independent chains of one operation in registers, enough of them to hide its latency.
#define ARITHMETIC(name, flop_per_lane, operation)                                                                     \
  static double name(void) {                                                                                           \
    vector sums[CHAINS], a = (vector){0} + one, b = (vector){0} + one;                                                 \
    _Pragma("GCC unroll 24") for (int c = 0; c < CHAINS; c++) sums[c] = a + one * c;                                   \
    for (int step = 0; step < STEPS; step++) {                                                                         \
      _Pragma("GCC unroll 24") for (int c = 0; c < CHAINS; c++) sums[c] = operation;                                   \
    }                                                                                                                  \
    _Pragma("GCC unroll 24") for (int c = 0; c < CHAINS; c++) a += sums[c];                                            \
    for (int lane = 0; lane < LANES; lane++) sink = a[lane];                                                           \
    return (double)STEPS * CHAINS * LANES * flop_per_lane;                                                             \
  }

ARITHMETIC(float32, 2, sums[c] * a + b)
#ifdef __AVX512BF16__
ARITHMETIC(bfloat16, 4, _mm512_dpbf16_ps(sums[c], (__m512bh)a, (__m512bh)b))
#endif

#ifdef __AVX2__
// Adds four products of bytes to each lane, with VNNI's one instruction or else AVX2's three. The first of those three
// saturates, so exact products may need more. It is in assembly because GCC copies the sums around the intrinsics.
static inline vector add_products(vector sum, vector a, vector b) {
#if defined __AVX512VNNI__
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined __AVXVNNI__
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  vector pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %3, %1, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
#endif
  return sum;
}
ARITHMETIC(int8, 8, add_products(sums[c], a, b))
#endif

// Reads this thread's part of the memory, at several places at once.
static double reads(void) {
  size_t length = BYTES / sizeof(vector) / omp_get_num_threads() / streams - 4 * 67; // keeps streams in other cache sets
  length -= length % 4;
  const vector *part = memory + omp_get_thread_num() * streams * length;
  vector a = {0}, b = {0};
  for (size_t i = 0; i < length; i += 4) {
    for (const vector *at = part + i; at < part + streams * length; at += length) a += at[0] + at[1], b += at[2] + at[3];
  }
  for (int lane = 0; lane < LANES; lane++) sink = (a + b)[lane];
  return (double)streams * length * sizeof(vector);
}

// The best rate of all threads together, where work returns how much one did.
static double best(double (*work)(void), int tries) {
  double most = 0;
  while (tries--) {
    double done = 0, start = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
    done += work();
    double rate = done / (omp_get_wtime() - start);
    if (rate > most) most = rate;
  }
  return most;
}

int main(void) {
  if (!(memory = aligned_alloc(2 << 20, BYTES))) return perror("ceilings"), 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
#pragma omp parallel for // puts each part on its reader's NUMA node
  for (size_t page = 0; page < BYTES; page += 4096) memset((char *)memory + page, 0x3c, 4096);
  double bandwidth = 0;
  for (streams = 1; streams <= 8; streams *= 2) {
    double rate = best(reads, 3);
    if (rate > bandwidth) bandwidth = rate;
  }
  printf("{\"bandwidth\": %.0f, \"float32\": %.0f", bandwidth, best(float32, TRIES));
#ifdef __AVX512BF16__
  printf(", \"bfloat16\": %.0f", best(bfloat16, TRIES));
#endif
#ifdef __AVX2__
  printf(", \"int8\": %.0f", best(int8, TRIES));
#endif
  puts("}");
}
