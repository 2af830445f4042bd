// The floating-point formats of device memory. Narrowing rounds to nearest, ties to even.
#pragma once

#include <immintrin.h>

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

}  // namespace standin
