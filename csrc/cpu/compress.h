// Turns blocks of floats into signs, scales and residuals.
#pragma once

#include "access.h"

namespace compressed_optim {
namespace {

// A block's values on their way to the wire.
struct Scratch {
  F vectors[kBlock / kLanes];

  template <class Place>
  INLINE F& operator[](Place at) {
    return vectors[at.word * (32 / kLanes) + at.first / kLanes];
  }
};

// The root mean square of the first `count` values. Clears the rest of their last row.
ELEMENTWISE float block_scale(Scratch& x, int count) {
  const int rows = (count + kColumns - 1) / kColumns;
  if (count % kColumns) {
    __builtin_memset(reinterpret_cast<float*>(x.vectors) + count, 0,
                     (rows * kColumns - count) * sizeof(float));
  }
  constexpr int kRowVectors = kColumns / kLanes;
  constexpr int kAtOnce = 8;  // independent sums that stay in registers
  F columns[kRowVectors];
  for (int first = 0; first < kRowVectors; first += kAtOnce) {
    F sums[kAtOnce] = {};
    for (int row = 0; row < rows; ++row) {
      const F* values = x.vectors + row * kRowVectors + first;
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i) sums[i] += values[i] * values[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kAtOnce; ++i) columns[first + i] = sums[i];
  }
  float total;
  fold(columns, 1, &total);
  return __builtin_sqrtf(total / static_cast<float>(count));
}

// Sends one block's values, a vector at a time, and keeps what that loses.
template <class Residual>
class Sender {
 public:
  INLINE Sender(const Span& block, Scratch& x, int residual_list, float weight)
      : block_(block),
        scale_(block_scale(x, block.count)),
        bits_(block.output() + kScaleBytes),
        residual_(block.elements<Residual>(residual_list)) {
    const float sent = __builtin_isfinite(scale_) ? scale_ * weight : __builtin_nanf("");
    __builtin_memcpy(block.output(), &sent, kScaleBytes);
  }

  // Whether send() will do: no value exceeds sqrt(kBlock) = 32 times the scale, so every
  // residual is within the limit.
  INLINE bool ordinary() const { return scale_ < kLimit / 64; }

  template <class Place>
  INLINE void send(Place at, F value) const {
    at.store_signs(bits_, signs(value));
    at.store(residual_, lost(value));
  }

  INLINE void send_all(Scratch& x) const {
    if (ordinary() && block_.count == kBlock) {
      return for_vectors(kBlock, [&](auto at) INLINE { send(at, x[at]); });
    }
    __builtin_memset(bits_, 0, block_.packed_bytes() - kScaleBytes);
    if (!__builtin_isfinite(scale_)) return;
    const F limit = splat(kLimit);
    for_vectors(block_.count, [&](auto at) INLINE {
      at.store_signs(bits_, signs(x[at]));
      at.store(residual_, larger(smaller(lost(x[at]), limit), -limit));
    });
  }

 private:
  static constexpr float kLimit = sizeof(Residual) == sizeof(Half) ? kHalfLimit : kFloatLimit;

  INLINE F lost(F value) const { return value - (F)((U)splat(scale_) | ((U)value & kSignBit)); }

  const Span block_;
  const float scale_;
  uint8_t* const bits_;
  Residual* const residual_;
};

// Compresses a span whose values are values_of(block)(at). Each block is sent while the next is
// computed: that keeps memory busy, and fills the time that divisions and roots take.
template <class Residual, class Values>
ELEMENTWISE void compress_blocks(const Span& span, int residual_list, Values values_of) {
  const float weight = span.job.replicas ? 1.0f / static_cast<float>(span.job.replicas) : 1.0f;
  Scratch x;
  bool computed = false;
  for (int number = 0; number < span.blocks(); ++number) {
    const Span block = span.block(number);
    if (!computed) {
      const auto value = values_of(block);
      for_vectors(block.count, [&](auto at) INLINE { x[at] = value(at); });
    }
    const Sender<Residual> sender(block, x, residual_list, weight);
    computed = sender.ordinary() && (number + 2) * kBlock <= span.count;
    if (computed) {
      const auto value = values_of(span.block(number + 1));
      for (size_t word = 0; word < kBlock / 32; ++word) {
        for_word(word, [&](auto at) INLINE { sender.send(at, x[at]); });
        for_word(word, [&](auto at) INLINE { x[at] = value(at); });
      }
    } else {
      sender.send_all(x);
    }
  }
}

// Sets `sum` to the other ranks' messages for a block, added in rank order.
void add_messages(const Span& block, Scratch& sum) {
  const int64_t others = block.job.replicas - 1;
  const auto other = [&](int64_t n) { return Packed(block.input(n + (n >= block.job.rank))); };
  const Packed first = other(0), second = other(1);
  for_vectors(block.count, [&](auto at) INLINE { sum[at] = first.decode(at) + second.decode(at); });
  for (int64_t n = 2; n < others; ++n) {
    const Packed next = other(n);
    for_vectors(block.count, [&](auto at) INLINE { sum[at] += next.decode(at); });
  }
}

// As compress_blocks, with the other ranks' messages added if the job has any.
template <class Residual, class Values>
ELEMENTWISE void compress(const Span& span, int residual_list, Values own_of) {
  if (span.job.replicas <= 1) return compress_blocks<Residual>(span, residual_list, own_of);
  if (span.job.replicas == 2) {
    return compress_blocks<Residual>(span, residual_list, [&](const Span& block) INLINE {
      const Packed other(block.input(1 - span.job.rank));
      return [=, own = own_of(block)](auto at) INLINE { return own(at) + other.decode(at); };
    });
  }
  Scratch others;
  compress_blocks<Residual>(span, residual_list, [&](const Span& block) INLINE {
    add_messages(block, others);
    return [&others, own = own_of(block)](auto at) INLINE { return own(at) + others[at]; };
  });
}

}  // namespace
}  // namespace compressed_optim
