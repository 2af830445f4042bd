// The math and bit intrinsics that the C library lacks. Fast approximations are exact here.
#pragma once

#include <math.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstring>
#include <type_traits>

// glibc declares these names for its own use.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

namespace standin::simt {

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Conversions to integers saturate, and NaN gives 0.
template <class To>
To saturate(long double x) {
  using Limits = std::numeric_limits<To>;
  return x != x ? 0 : static_cast<To>(std::clamp<long double>(x, Limits::min(), Limits::max()));
}

// rounded keeps a result from being fused into the next operation.
template <class T>
T rounded(T x) {
  asm("" : "+x"(x));
  return x;
}

namespace intrinsics {

template <class A, class B, class T = std::common_type_t<A, B>>
T min(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return fmin(T(a), T(b));
  return std::min<T>(a, b);
}

template <class A, class B, class T = std::common_type_t<A, B>>
T max(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return fmax(T(a), T(b));
  return std::max<T>(a, b);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(M_PI * x); }
inline float cospif(float x) { return cos(M_PI * x); }
inline void sincospif(float x, float* s, float* c) { *s = sinpif(x), *c = cospif(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrt(x); }
inline float __fadd_rn(float a, float b) { return rounded(a) + rounded(b); }
inline float __fsub_rn(float a, float b) { return rounded(a) - rounded(b); }
inline float __fmul_rn(float a, float b) { return rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __dadd_rn(double a, double b) { return rounded(a) + rounded(b); }
inline double __dmul_rn(double a, double b) { return rounded(a * b); }

inline int __float_as_int(float x) { return same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }

inline int __float2int_rn(float x) { return saturate<int>(nearbyintf(x)); }
inline int __float2int_rz(float x) { return saturate<int>(x); }
inline int __float2int_rd(float x) { return saturate<int>(floorf(x)); }
inline int __float2int_ru(float x) { return saturate<int>(ceilf(x)); }
inline unsigned __float2uint_rn(float x) { return saturate<unsigned>(nearbyintf(x)); }
inline unsigned __float2uint_rz(float x) { return saturate<unsigned>(x); }
inline long long __float2ll_rn(float x) { return saturate<long long>(nearbyintf(x)); }
inline unsigned long long __float2ull_rn(float x) { return saturate<unsigned long long>(nearbyintf(x)); }
inline unsigned long long __float2ull_rz(float x) { return saturate<unsigned long long>(x); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __ull2float_rn(unsigned long long x) { return x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned long long __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; i++) reversed |= (x >> i & 1) << (31 - i);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

}  // namespace intrinsics
}  // namespace standin::simt
