// Turns codes into pairs of 16-bit floats, two numbers to an instruction, for all the fast kernels.
//
// The results are a row's numbers divided by its kRowFactor, which keeps them within the range of float16.
// A scale that the 16-bit type does not hold is applied in two terms to a byte, but is rounded for a nibble,
// where there is no time for that. A row's lone scale is never rounded, since it is all in the factor.
#pragma once

#include <ptx.cuh>

#include "gemv.cuh"
#include "quantized.cuh"

constexpr int kChunkBytes = 16;  // of the codes that a lane loads at once

// Arithmetic on two 16-bit floats in a word.
template <int Type>
struct Pairs {
  static constexpr int kMantissaBits = Type == kF16 ? 10 : 7, kBias = Type == kF16 ? 15 : 127;
  static constexpr uint32_t kBoth = 0x10001, kSigns = 0x8000 * kBoth, kOnes = (kBias << kMantissaBits) * kBoth;
  // This power of 2 has steps of 1, so that an integer in its low bits adds to it.
  static constexpr uint32_t kCounter = ((kBias + kMantissaBits) << kMantissaBits) * kBoth;

  static __device__ __forceinline__ uint32_t of(float low, float high) { return pair_as<Type>(low, high); }

  static __device__ __forceinline__ float half(uint32_t pair, int which) {
    if (Type == kF16) return __half2float(__ushort_as_half(pair >> 16 * which));
    return __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
  }

  static __device__ __forceinline__ uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return Type == kF16 ? fma_f16x2(a, b, c) : fma_bf16x2(a, b, c);
  }

  static __device__ __forceinline__ uint32_t times(uint32_t a, uint32_t b) { return fma(a, b, kSigns); }
  static __device__ __forceinline__ uint32_t minus(uint32_t a, uint32_t b) { return fma(b, kOnes | kSigns, a); }
};

// A row of the matrix.
struct QuantizedLine {
  const uint8_t* codes;
  const float* scaling;
  float normalizer;

  QuantizedLine() = default;
  __device__ __forceinline__ QuantizedLine(const QuantizedMatrix& w, int64_t row)
      : codes(w.codes_of(row)), scaling(w.scaling_of(row)), normalizer(scaling[kRowNormalizer]) {}

  __device__ __forceinline__ float factor() const { return scaling[kRowFactor]; }
};

// The aligned word that holds a group's scale, and the group's zero point. Nothing is done to them until
// they are needed, so that their loads stay in flight. All zeros make numbers of 0 out of codes of 0.
struct StoredScale {
  uint32_t word, zero;
};

// A group's scale as a pair. other is the offset of Int4's levels, or for bytes what rounding took from the scale.
struct PairScale {
  uint32_t scale, other;
};

// The matrix's groups are a power of 2, and no smaller than a chunk. Those of FP4 may be half of one, if two scales fit a word.
template <int Code, int Type>
class Unpacker {
  using P = Pairs<Type>;
  static constexpr bool kNibbles = Code == kInt4 || Code == kFP4;

 public:
  static constexpr int kBits = kNibbles ? 4 : 8;
  static constexpr int kPerChunk = kChunkBytes * 8 / kBits, kEights = kPerChunk / 8;
  static constexpr int kEightsPerScale = Code == kFP4 ? 2 : kEights;

  // Every type of scale becomes a float32 by the same steps, so the loops have no branch on it: shift it to
  // the top of the word, shift its exponent down into place, mask it, and correct the exponent's bias.
  __device__ __forceinline__ explicit Unpacker(const QuantizedMatrix& w) : zeros_at_(w.zeros_at), group_log_(__ffs(w.group) - 1) {
    const int type = w.scale_type;
    size_log_ = type == kF32 ? 2 : type < kScaleE4M3 ? 1 : 0;
    down_ = type == kF16 ? 3 : type == kScaleE4M3 ? 4 : type == kScaleE8M0 ? 1 : 0;
    mask_ = (~0u << (32 - (8 << size_log_)) & 0x7fffffff) >> down_ | 0x80000000;
    if (type == kScaleE8M0) mask_ = 0x7f800000;
    rebias_ = type == kF16 ? 0x1p112f : type == kScaleE4M3 ? 0x1p120f : 1.0f;
  }

  static __device__ __forceinline__ const uint8_t* codes_at(const QuantizedLine& line, int input) {
    return line.codes + (unsigned)input / (8 / kBits);
  }

  __device__ __forceinline__ StoredScale fetch_scale(const QuantizedLine& line, int input) const {
    const unsigned group = (unsigned)input >> group_log_;
    StoredScale stored = {reinterpret_cast<const uint32_t*>(line.scaling + kRowFactors)[group << size_log_ >> 2], kMidpoint};
    if (Code == kInt4 && zeros_at_) stored.zero = reinterpret_cast<const uint8_t*>(line.scaling)[zeros_at_ + group];
    return stored;
  }

  // stored was fetched for the chunk that holds the input.
  __device__ __forceinline__ PairScale scale_at(const QuantizedLine& line, const StoredScale& stored, int input) const {
    const int up = 32 - (8 << size_log_) - 8 * ((unsigned)input >> group_log_ << size_log_ & 3);
    const float stored_scale = __uint_as_float((int)(stored.word << up) >> down_ & mask_) * rebias_;
    const float scale = stored_scale * line.normalizer * kShortfall;
    const uint32_t rounded = P::of(scale, scale);
    if (kNibbles) return {rounded, stored.zero * P::kBoth + P::kCounter};
    const float rest = scale - P::half(rounded, 0);
    return {rounded, P::of(rest, rest)};
  }

  // Gives eight consecutive numbers, from the word or the two that hold their codes.
  static __device__ __forceinline__ Eight unpack(const uint32_t* words, const PairScale& s) {
    Eight numbers;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (Code == kInt4) {
        numbers.at[i] = P::times(P::minus(and_or(words[0] >> 4 * i, 0xf * P::kBoth, P::kCounter), s.other), s.scale);
      } else if constexpr (Code == kFP4) {
        numbers.at[i] = P::times(small_floats(words[0] >> i / 2 * 8, i % 2 * 4), s.scale);
      } else {
        const uint32_t bytes = __byte_perm(words[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
        const uint32_t levels = Code == kFP8 ? small_floats(bytes, 0) : signed_bytes(bytes);
        numbers.at[i] = P::fma(levels, s.scale, P::times(levels, s.other));
      }
    }
    return numbers;
  }

 private:
  // The mantissa's bits in a code that is a float, and how many times too small small_floats makes it:
  // two to the difference of the exponents' biases.
  static constexpr int kCodeMantissaBits = Code == kFP8 ? 3 : 1;
  static constexpr float kShortfall = Code == kFP8   ? (Type == kF16 ? 0x1p8f : 0x1p120f)
                                      : Code == kFP4 ? (Type == kF16 ? 0x1p14f : 0x1p126f)
                                                     : 1.0f;

  // Moves the sign, exponent and mantissa of the code at a bit of each half to their places. Subnormals stay subnormal.
  static __device__ __forceinline__ uint32_t small_floats(uint32_t halves, int bit) {
    const uint32_t signs = P::kBoth << (kBits - 1 + bit), sizes = signs - (P::kBoth << bit);
    const int sign_shift = 16 - kBits - bit, size_shift = P::kMantissaBits - kCodeMantissaBits - bit;
    if (sign_shift - size_shift >= kBits) {
      // One multiplication makes both shifted copies, since they do not overlap.
      return (halves & (signs | sizes)) * ((1 << sign_shift) + (1 << size_shift)) & (P::kSigns | sizes << size_shift);
    }
    return ((halves & signs) << sign_shift) + ((halves & sizes) << size_shift);
  }

  // A signed byte is its low seven bits less its highest. In bfloat16 that bit doubles the counter, which also adds 128.
  static __device__ __forceinline__ uint32_t signed_bytes(uint32_t halves) {
    return P::minus(and_or(halves, 0x7f * P::kBoth, P::kCounter), and_or(halves, 0x80 * P::kBoth, P::kCounter));
  }

  int zeros_at_, group_log_, size_log_, down_;
  uint32_t mask_;
  float rebias_;
};

template <int Code, int Type>
__device__ __forceinline__ void dequantize_eight(const QuantizedProduct& p, int input) {
  using U = Unpacker<Code, Type>;
  using P = Pairs<Type>;
  const U unpacker(p.w);
  const QuantizedLine line(p.w, blockIdx.x);
  const auto words = *reinterpret_cast<const Pack<uint32_t, U::kBits / 4>*>(U::codes_at(line, input));
  Eight numbers = U::unpack(words.at, unpacker.scale_at(line, unpacker.fetch_scale(line, input), input));
  const float factor = line.factor();
#pragma unroll
  for (uint32_t& pair : numbers.at) pair = P::of(P::half(pair, 0) * factor, P::half(pair, 1) * factor);
  *reinterpret_cast<Eight*>(static_cast<uint16_t*>(p.dst) + blockIdx.x * p.dst_stride + input) = numbers;
}

// Grid: (rows of dst, enough for a thread per 8 inputs). The stride of dst is a multiple of 8, and its padding is written too.
template <int Type>
__device__ __forceinline__ void dequantize_by_eights(const QuantizedProduct& p) {
  take_turn();
  const int input = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (input >= p.inputs) return;
  if (p.w.code == kInt8) dequantize_eight<kInt8, Type>(p, input);
  if (p.w.code == kFP8) dequantize_eight<kFP8, Type>(p, input);
  if (p.w.code == kInt4) dequantize_eight<kInt4, Type>(p, input);
  if (p.w.code == kFP4) dequantize_eight<kFP4, Type>(p, input);
}
