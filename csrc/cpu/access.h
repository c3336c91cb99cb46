// How kernels reach memory: a span of one tensor, walked a vector at a time.
#pragma once

#include "job.h"

namespace compressed_optim {
ELEMENTWISE bool all_negative(F x) { return signs(x) == (1u << kLanes) - 1; }
}  // namespace compressed_optim

#include "../common/math.h"

#define INLINE __attribute__((always_inline))

namespace compressed_optim {
namespace {

// Unlike memcpy, these tell the compiler that storing floats leaves a word of signs as it was.
typedef F UnalignedF __attribute__((aligned(alignof(float))));
typedef uint32_t UnalignedWord __attribute__((aligned(1)));

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// One unit of work: up to a tile of one tensor, from a block boundary.
struct Span {
  const Job& job;
  int64_t tensor;
  int64_t start;
  int count;
  int64_t offset;
  const float* widened;  // a copy of the span's gradient, if that has 16 bits

  // Where this span begins in a list's tensor; null if the list has no such tensor.
  template <class T>
  T* elements(int list) const {
    T* first = static_cast<T*>(job.lists[list][tensor]);
    return first ? first + start : nullptr;
  }
  const float* gradient(int list) const { return widened ? widened : elements<float>(list); }
  // The same, for a list whose tensors are in the wire format.
  uint8_t* packed(int list) const {
    return static_cast<uint8_t*>(job.lists[list][tensor]) + start / kBlock * kBlockBytes;
  }
  const uint8_t* input(int64_t replica = 0) const {
    return job.input + replica * job.stride + offset;
  }
  uint8_t* output() const { return job.output + offset; }
  Coefficients coefficients() const { return job.coefficients[tensor]; }

  int blocks() const { return (count + kBlock - 1) / kBlock; }
  INLINE Span block(int number) const {
    const int left = count - number * kBlock;
    return {job, tensor, start + number * kBlock, left < kBlock ? left : kBlock,
            offset + number * kBlockBytes, widened ? widened + number * kBlock : nullptr};
  }
  int packed_bytes() const { return blocks() * kScaleBytes + (count + 31) / 32 * 4; }
};

// One vector of a span. Only the last can be short: it loads zeros in its missing lanes.
template <bool kWhole>
struct At {
  size_t word;  // counts 32 elements, which share a word of sign bits
  int first;    // within those
  int lanes;

  INLINE size_t index() const { return word * 32 + first; }

  template <class V, class T>
  INLINE V read(const T* from) const {
    V value = {};
    __builtin_memcpy(&value, from + index(), (kWhole ? kLanes : lanes) * sizeof(T));
    return value;
  }
  template <class V, class T>
  INLINE void write(T* to, V value) const {
    __builtin_memcpy(to + index(), &value, (kWhole ? kLanes : lanes) * sizeof(T));
  }

  INLINE F load(const float* from) const { return read<F>(from); }
  INLINE F load(const Half* from) const { return from_half(read<H>(from)); }
  INLINE F load(const BFloat16* from) const { return (F)(widen(read<H>(from)) << 16); }

  INLINE void store(float* to, F x) const {
    if (!kWhole) return write(to, x);
    *reinterpret_cast<UnalignedF*>(to + index()) = x;
  }
  INLINE void store(Half* to, F x) const { write(to, to_half(x)); }
  INLINE void store(BFloat16* to, F x) const { write(to, narrow(bfloat16_bits((U)x))); }

  // For kernels whose arithmetic keeps the processor from looking far enough ahead. A prefetch
  // never faults. `kCache` is the level that is to hold the line.
  template <int kCache = 1, class T>
  INLINE void prefetch(const T* stream, size_t distance) const {
    constexpr size_t kLine = 64;
    if (first * sizeof(T) % kLine) return;
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(stream) + (index() + distance) * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 4 - kCache);
  }

  INLINE void store_signs(uint8_t* bits, unsigned value) const {
    uint8_t* const byte = bits + word * 4 + first / 8;
    const uint16_t merged = static_cast<uint16_t>(first % 8 ? *byte | value << first % 8 : value);
    __builtin_memcpy(byte, &merged, (kLanes + 7) / 8);
  }
};

// Calls body(at) for each vector of 32 elements.
template <class Body>
ELEMENTWISE void for_word(size_t word, Body body) {
#pragma GCC unroll 8
  for (int first = 0; first < 32; first += kLanes) body(At<true>{word, first, kLanes});
}

// Calls body(at) for each vector of `count` elements.
template <class Body>
ELEMENTWISE void for_vectors(int count, Body body) {
  const size_t words = count / 32;
  for (size_t word = 0; word < words; ++word) for_word(word, body);
  for (int first = 0, left = count % 32; left > 0; first += kLanes, left -= kLanes) {
    body(At<false>{words, first, left < kLanes ? left : kLanes});
  }
}

// A block in the wire format, times a factor.
struct Packed {
  float scale;
  const uint8_t* bits;

  explicit Packed(const uint8_t* block, float factor = 1.0f) : bits(block + kScaleBytes) {
    __builtin_memcpy(&scale, block, kScaleBytes);
    scale *= factor;
  }
  template <class Place>
  INLINE F decode(Place at) const {
    return with_signs(scale, reinterpret_cast<const UnalignedWord*>(bits)[at.word], at.first);
  }
};

// A block of a mask.
struct Mask {
  const UnalignedWord* words;

  explicit Mask(const uint8_t* block)
      : words(reinterpret_cast<const UnalignedWord*>(block + kScaleBytes)) {}
  // `x`, with zeros in the lanes whose bits are set.
  template <class Place>
  INLINE F clear(Place at, F x) const {
    return (F)((U)x & (((U)with_signs(1.0f, words[at.word], at.first) >> 31) - 1u));
  }
};

// Folds a row of column sums in halves until `keep` are left, and writes those to `out`.
template <int kVectors>
ELEMENTWISE void fold(F (&row)[kVectors], int keep, float* out) {
  int width = kVectors * kLanes;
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
