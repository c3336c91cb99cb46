// How kernels reach memory: a span of one tensor, walked a vector at a time.
#pragma once

#include "../common/math.h"
#include "job.h"

#define INLINE __attribute__((always_inline))

namespace compressed_optim {
namespace {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// One unit of work: a block (or, for the survey, a tile) of one tensor.
struct Span {
  const Job& job;
  int64_t tensor;
  int64_t start;
  int count;
  int64_t offset;

  // Where this span begins in a column's tensor; null if the column has no such tensor.
  template <class T>
  T* elements(int column) const {
    T* first = static_cast<T*>(job.columns[column][tensor]);
    return first ? first + start : nullptr;
  }
  // The same, for a column whose tensors are in the wire format.
  uint8_t* packed(int column) const {
    return static_cast<uint8_t*>(job.columns[column][tensor]) + start / kBlock * kBlockBytes;
  }
  const uint8_t* input(int64_t peer = 0) const { return job.input + peer * job.stride + offset; }
  uint8_t* output() const { return job.output + offset; }
  Coefficients coefficients() const { return job.coefficients[tensor]; }
  int packed_bytes() const { return kScaleBytes + (count + 31) / 32 * 4; }
};

// One vector of a span. Only the last can be short: it loads zeros in its missing lanes.
template <bool kWhole>
struct At {
  int index;
  int lanes;

  template <class V, class T>
  INLINE V read(const T* from) const {
    V value = {};
    __builtin_memcpy(&value, from + index, (kWhole ? kLanes : lanes) * sizeof(T));
    return value;
  }
  template <class V, class T>
  INLINE void write(T* to, V value) const {
    __builtin_memcpy(to + index, &value, (kWhole ? kLanes : lanes) * sizeof(T));
  }

  INLINE F load(const float* from) const { return read<F>(from); }
  INLINE F load(const Half* from) const { return from_half(read<H>(from)); }
  INLINE F load(const BFloat16* from) const { return (F)(widen(read<H>(from)) << 16); }

  INLINE void store(float* to, F x) const { write(to, x); }
  INLINE void store(Half* to, F x) const {
    write(to, to_half(larger(smaller(x, splat(kHalfMax)), splat(-kHalfMax))));
  }
  INLINE void store(BFloat16* to, F x) const { write(to, narrow(bfloat16_bits((U)x))); }

  // This vector's share of a block's sign bits. Bits past the vector's own may be set.
  INLINE unsigned load_signs(const uint8_t* bits) const {
    uint16_t word = 0;
    __builtin_memcpy(&word, bits + (index >> 3), (kLanes + 7) / 8);
    return kLanes < 8 ? word >> (index & 7) : word;
  }
  INLINE void store_signs(uint8_t* bits, unsigned value) const {
    if (kLanes < 8 && (index & 7)) value = bits[index >> 3] | value << (index & 7);
    const uint16_t word = static_cast<uint16_t>(value);
    __builtin_memcpy(bits + (index >> 3), &word, (kLanes + 7) / 8);
  }

  // Asks for this place in the next block. The hardware's prefetcher stops at each page, and
  // while a kernel works on what it holds in cache. A prefetch never faults.
  template <class T>
  INLINE void prefetch(const T* stream) const {
    if (index * sizeof(T) % 64 != 0) return;
    const uintptr_t next = reinterpret_cast<uintptr_t>(stream) + (index + kBlock) * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(next));
  }
};

// Calls body(at) for each vector of `count` elements.
template <class Body>
ELEMENTWISE void for_vectors(int count, Body body) {
  constexpr int kGroup = 32;  // a cache line of 16-bit values
  int index = 0;
  for (int group = 0; group < count / kGroup; ++group, index += kGroup) {
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; i += kLanes) body(At<true>{group * kGroup | i, kLanes});
  }
  for (; index < count; index += kLanes) {
    body(At<false>{index, count - index < kLanes ? count - index : kLanes});
  }
}

// A block in the wire format.
struct Packed {
  float scale;
  const uint8_t* bits;

  explicit Packed(const uint8_t* block) : bits(block + kScaleBytes) {
    __builtin_memcpy(&scale, block, kScaleBytes);
  }
  template <class Place>
  INLINE F decode(Place at) const {
    return with_signs(splat(scale), at.load_signs(bits));
  }
};

constexpr int kRowVectors = kColumns / kLanes;

// Folds a row of column sums in halves until `keep` are left, and writes those to `out`.
ELEMENTWISE void fold(F* row, int keep, float* out) {
  int width = kColumns;
  for (; width > keep && width > kLanes; width /= 2) {
    const int half = width / 2 / kLanes;
    for (int i = 0; i < half; ++i) row[i] += row[i + half];
  }
  float rest[kSketch];
  __builtin_memcpy(rest, row, width * sizeof(float));
  for (; width > keep; width /= 2) {
    for (int i = 0; i < width / 2; ++i) rest[i] += rest[i + width / 2];
  }
  __builtin_memcpy(out, rest, keep * sizeof(float));
}

}  // namespace
}  // namespace compressed_optim
