// How a quantised matrix lies in memory, and the plain way to read it.
//
// Its codes are row-major, in rows that are padded with zeros to a multiple of 16 bytes. Bytes are in their natural
// order. A word of 8 nibbles has the even codes in its low half and the odd ones in its high half, so that a mask
// picks two neighbours as a pair of 16-bit numbers.
//
// Each row also has a line of scaling: a few floats, the scale of each group in its stored type, and then, if the
// format has them, a byte for each group's zero point. A line starts at a multiple of 4 bytes.
#pragma once

#include "e4m3.cuh"
#include "route.cuh"

// The values of device.Code.
enum { kInt8 = 1, kFP8, kInt4, kFP4 };

// The values of device.DType that only scales have.
enum { kScaleE4M3 = 4, kScaleE8M0 = 5 };

constexpr int kMidpoint = 8;  // the zero point of Int4 in a format without any

// The floats that start a line of scaling. kRowGlobal multiplies every scale. The fast kernels split it in two:
// kRowNormalizer takes the row's scales to at most 1 in size, where 16-bit floats hold them well, and kRowFactor is the rest.
enum { kRowGlobal, kRowNormalizer, kRowFactor, kRowFactors };

struct QuantizedMatrix {
  const uint8_t* codes;
  int code_pitch;
  const uint8_t* scaling;
  int scaling_pitch;
  int zeros_at;  // in a line of scaling, or 0 if the format has none
  int code, scale_type;
  int group;  // no less than the columns, if a row has one scale

  __device__ __forceinline__ const uint8_t* codes_of(int64_t row) const { return codes + row * code_pitch; }

  __device__ __forceinline__ const float* scaling_of(int64_t row) const {
    return reinterpret_cast<const float*>(scaling + row * scaling_pitch);
  }

  __device__ __forceinline__ float scale(int64_t row, int index) const {
    const void* scales = scaling_of(row) + kRowFactors;
    if (scale_type < kScaleE4M3) return load_as(scale_type, scales, index);
    const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
    if (scale_type == kScaleE4M3) return from_e4m3(byte);
    return byte == 0 ? 0x1p-127f : __uint_as_float(byte << 23);
  }

  __device__ __forceinline__ float level(int64_t row, int col) const {
    if (code == kInt8) return (int8_t)codes_of(row)[col];
    if (code == kFP8) return from_e4m3(codes_of(row)[col]);
    const uint32_t word = reinterpret_cast<const uint32_t*>(codes_of(row))[col / 8];
    const int nibble = word >> (col % 2 * 16 + col % 8 / 2 * 4) & 0xf;
    if (code == kInt4) return nibble - (zeros_at ? scaling[row * scaling_pitch + zeros_at + col / group] : kMidpoint);
    const int exponent = nibble >> 1 & 3, mantissa = nibble & 1;
    const float size = exponent == 0 ? 0.5f * mantissa : 0.25f * ((2 + mantissa) << exponent);
    return nibble & 8 ? -size : size;
  }

  // Is the number that device.Matrix.Dequantize gives.
  __device__ __forceinline__ float operator()(int64_t row, int col) const {
    return level(row, col) * (scale(row, col / group) * scaling_of(row)[kRowGlobal]);
  }
};

// The product of x with w. A gated w has its gates and then its ups, and that of an MoE layer has each expert's matrix in turn.
struct QuantizedProduct {
  void* dst;
  int64_t dst_stride;
  int dst_type;
  const void* x;
  int x_stride, x_type, rows;
  QuantizedMatrix w;
  int inputs, outputs;
  const float* bias;  // or null
  int activation;
  // Outside an MoE layer bundles is null. Within one, slot s reads row s/slots_per_row of x, and writes row s of dst.
  const Bundle* bundles;
  const int* order;
  int slots_per_row;
  int parts, rows_per_part;  // into which blocks cut x, or a bundle
  int inputs_per_slice;
};
