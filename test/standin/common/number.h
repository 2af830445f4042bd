// The floating-point formats of device memory. Narrowing rounds to nearest, ties to even.
#pragma once

#include <immintrin.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace standin {

struct F16 {
  uint16_t bits;
  F16(float x) : bits(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)) {}
  operator float() const { return _cvtsh_ss(bits); }
};

struct BF16 {
  uint16_t bits;
  BF16(float x) {
    uint32_t wide;
    memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    float x;
    memcpy(&x, &wide, 4);
    return x;
  }
};

// A byte is a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. All ones are NaN.
inline float from_e4m3(unsigned char byte) {
  static const std::array<float, 256> all = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 128; code++) {
      int exponent = code >> 3, mantissa = code & 7;
      values[code] = code == 127 ? NAN : exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
      values[128 + code] = -values[code];
    }
    return values;
  }();
  return all[byte];
}

}  // namespace standin
