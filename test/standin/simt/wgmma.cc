// A product is computed when it is issued, and reaches its registers at its wait. Until then
// they hold NaN, and the wait fails if any operand has changed.
#include "simt/wgmma.h"

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "common/gpus.h"
#include "common/number.h"

namespace standin::simt::wgmma {
namespace {

constexpr int kRows = 16, kMaxColumns = 256, kMaxInputs = 32;

// Sixteen bytes of an operand, and what they held.
struct Seen {
  const void* place;
  unsigned char bytes[16];
};

struct Pending {
  size_t group;
  int columns;
  std::array<float*, 32> registers;  // of each lane
  std::vector<float> sums;           // row after row
  std::vector<Seen> operands;
};

struct Warp {
  std::vector<Pending> pending;
  size_t groups = 0;
  bool fenced = false;
};

Warp* const warps = new Warp[kMaxThreads / 32];
bool unfenced_copies[kMaxThreads];

Warp& this_warp() { return warps[thread_number() / 32]; }

const void* see(Pending& product, const void* place) {
  product.operands.push_back({place, {}});
  memcpy(product.operands.back().bytes, place, 16);
  return place;
}

// "Matrix Descriptor Format", with a swizzle of 128 bytes: bits 4 to 6 of an address are xored with bits 7 to 9.
struct Descriptor {
  uint32_t start, leading, stride;

  explicit Descriptor(uint64_t bits) : start((bits & 0x3fff) << 4), leading((bits >> 16 & 0x3fff) << 4), stride((bits >> 32 & 0x3fff) << 4) {
    if (bits >> 62 != 1 || bits >> 49 & 7) die("wgmma", "only a swizzle of 128 bytes, with no base offset, is implemented");
  }

  const void* chunk(Pending& product, uint32_t offset) const {
    uint32_t address = start + offset;
    const unsigned char* place = shared_at(address ^ (address >> 7 & 7) << 4);
    if (!is_shared(place, 16)) fail(Fault::kAddress, "a wgmma operand is outside shared memory");
    return see(product, place);
  }
};

int widen(float* to, const void* chunk, Type type) {
  if (type == Type::kE4M3) {
    for (int i = 0; i < 16; i++) to[i] = from_e4m3(static_cast<const unsigned char*>(chunk)[i]);
    return 16;
  }
  for (int i = 0; i < 8; i++) to[i] = type == Type::kF16 ? float(static_cast<const F16*>(chunk)[i]) : float(static_cast<const BF16*>(chunk)[i]);
  return 8;
}

// K-major: ((8,m),(T,2)):((8T,SBO),(1,T)), where T elements are 16 bytes. It returns the number of inputs.
int read_line(float* to, Pending& product, const Descriptor& matrix, int line, Type type) {
  uint32_t offset = line % 8 * 128 + line / 8 * matrix.stride;
  int half = widen(to, matrix.chunk(product, offset), type);
  return half + widen(to + half, matrix.chunk(product, offset + 16), type);
}

// Calls visit with each lane's register for a sum, and that sum.
template <class Visit>
void each_sum(Pending& product, Visit visit) {
  for (int l = 0; l < 32; l++) {
    for (int i = 0; i < product.columns / 2; i++) {
      visit(product.registers[l][i], product.sums[(l / 4 + i / 2 % 2 * 8) * product.columns + i / 4 * 8 + l % 4 * 2 + i % 2]);
    }
  }
}

void apply_multiply(void* const* lanes, uint32_t) {
  Warp& warp = this_warp();
  const Operands& o = *static_cast<Operands*>(lanes[0]);
  if (!warp.fenced) fail(Fault::kTrap, "a wgmma has no wgmma.fence since the last wait");
  if (position.block_size.x % 128) fail(Fault::kTrap, "a wgmma needs whole warpgroups");
  Pending product = {warp.groups, o.columns, {}, std::vector<float>(kRows * o.columns), {}};

  float a[kRows][kMaxInputs], b[kMaxInputs][kMaxColumns], line[kMaxInputs];
  int inputs = 16;
  for (int l = 0; l < 32; l++) {
    const Operands& own = *static_cast<Operands*>(lanes[l]);
    if (own.a != o.a || own.b != o.b || own.adds != o.adds) fail(Fault::kTrap, "the lanes of a wgmma differ in their descriptors");
    product.registers[l] = own.d;
    if (!own.a_registers) continue;
    widen(line, see(product, own.a_registers), o.type);
    for (int i = 0; i < 8; i++) a[l / 4 + (i & 2) * 4][l % 4 * 2 + i % 2 + i / 4 * 8] = line[i];
  }
  for (int r = 0; r < kRows && !o.a_registers; r++) {
    inputs = read_line(a[r], product, Descriptor(o.a), thread_number() / 32 % 4 * kRows + r, o.type);
  }
  const Descriptor of_b(o.b);
  for (int n = 0; n < o.columns && !o.b_transposed; n++) {
    read_line(line, product, of_b, n, o.type);
    for (int k = 0; k < inputs; k++) b[k][n] = line[k];
  }
  // MN-major: ((T,8,m),(8,k)):((1,T,LBO),(8T,SBO)).
  for (int i = 0; i < inputs * o.columns / 8 && o.b_transposed; i++) {
    int k = i % inputs, n = i / inputs * 8;
    widen(&b[k][n], of_b.chunk(product, n % 64 * 2 + n / 64 * of_b.leading + k % 8 * 128 + k / 8 * of_b.stride), o.type);
  }

  if (o.adds) each_sum(product, [](float& held, float& sum) { sum = held; });
  for (const Pending& earlier : warp.pending) {
    if (o.adds && earlier.registers == product.registers) product.sums = earlier.sums;
  }
  for (int r = 0; r < kRows; r++) {
    for (int n = 0; n < o.columns; n += 8) {
      float* sums = &product.sums[r * o.columns + n];
      __m256 eight = _mm256_loadu_ps(sums);
      for (int k = 0; k < inputs; k++) eight = _mm256_fmadd_ps(_mm256_set1_ps(a[r][k]), _mm256_loadu_ps(&b[k][n]), eight);
      _mm256_storeu_ps(sums, eight);
    }
  }
  each_sum(product, [](float& held, float&) { held = NAN; });
  warp.pending.push_back(std::move(product));
}

void apply_wait(void* const* lanes, uint32_t) {
  Warp& warp = this_warp();
  warp.fenced = false;
  while (!warp.pending.empty() && warp.pending.front().group + *static_cast<size_t*>(lanes[0]) < warp.groups) {
    Pending product = std::move(warp.pending.front());
    warp.pending.erase(warp.pending.begin());
    for (const Seen& seen : product.operands) {
      if (memcmp(seen.place, seen.bytes, 16)) fail(Fault::kTrap, "an operand of a wgmma changed before its wait");
    }
    bool superseded = false;
    for (const Pending& later : warp.pending) superseded |= later.registers == product.registers;
    if (!superseded) each_sum(product, [](float& held, float& sum) { held = sum; });
  }
}

constexpr WarpOp kFence = {"wgmma.fence", true, [](void* const*, uint32_t) { this_warp().fenced = true; }};
constexpr WarpOp kCommit = {"wgmma.commit_group", true, [](void* const*, uint32_t) { this_warp().groups++; }};
constexpr WarpOp kMultiply = {"wgmma.mma_async", true, apply_multiply};
constexpr WarpOp kWait = {"wgmma.wait_group", true, apply_wait};

}  // namespace

void fence(Site site) { converge(kFence, ~0u, site, nullptr); }

void multiply(const Operands& operands, Site site) {
  if (gpu_capability() != 90) fail(Fault::kTrap, "wgmma at line %d needs compute capability 9.0", site);
  if (unfenced_copies[thread_number()]) fail(Fault::kTrap, "wgmma at line %d follows a cp.async without a fence.proxy.async", site);
  converge(kMultiply, ~0u, site, const_cast<Operands*>(&operands));
}

void commit(Site site) { converge(kCommit, ~0u, site, nullptr); }

void wait(size_t groups_left, Site site) { converge(kWait, ~0u, site, &groups_left); }

void note_copy_landed() { unfenced_copies[thread_number()] = true; }

void fence_proxy() { unfenced_copies[thread_number()] = false; }

void end_thread() {
  fence_proxy();
  if (!this_warp().pending.empty()) fail(Fault::kTrap, "it ended with a wgmma in flight");
}

}  // namespace standin::simt::wgmma
