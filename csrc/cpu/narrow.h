// Tensors of 16 bits: gradients, and the mirrors of float32 masters.
//
// They are converted just before and after a kernel, in pieces that stay in the cache. So the
// kernels are compiled for float32 alone, and memory is still passed over once.
#pragma once

#include "access.h"

namespace compressed_optim {
namespace {

constexpr int kPiece = 4 * kBlock;
constexpr uint32_t kInfinity = 0x7f800000u;

// Unlike At's loads and stores, these also take infinities and NaNs.
ELEMENTWISE F value_of(H bits, const BFloat16*) { return (F)(widen(bits) << 16); }

ELEMENTWISE F value_of(H bits, const Half*) {
  return (F)((U)from_half(bits) | ((U)((widen(bits) & 0x7c00u) == 0x7c00u) & kInfinity));
}

// Puts `infinity` or `nan` where x is one, and `finite` elsewhere.
ELEMENTWISE H unless_special(F x, U finite, uint32_t infinity, uint32_t nan) {
  const U signed_infinity = ((U)x & kSignBit) >> 16 | infinity;
  const U special = x == x ? signed_infinity : U{} + nan;
  return narrow(((U)x & kInfinity) == kInfinity ? special : finite);
}

ELEMENTWISE F within(F x, float limit) { return larger(smaller(x, splat(limit)), splat(-limit)); }

// Whether no lane is too large or a NaN, which saves looking after those.
ELEMENTWISE bool ordinary(F x, float limit) {
  return all_negative((F)(((U)x & ~kSignBit) - (U)splat(limit)));
}

ELEMENTWISE H nearest(F x, const BFloat16*) {
  if (__builtin_expect(ordinary(x, kBFloat16Limit), 1)) return narrow(bfloat16_bits((U)x));
  return unless_special(x, bfloat16_bits((U)within(x, kBFloat16Limit)), 0x7f80u, kBFloat16NaN);
}

ELEMENTWISE H nearest(F x, const Half*) {
  if (__builtin_expect(ordinary(x, kHalfLimit), 1)) return to_half(x);
  return unless_special(x, widen(to_half(within(x, kHalfLimit))), 0x7c00u, kHalfNaN);
}

ELEMENTWISE bool is_narrow(const Entry* list, int64_t tensor) {
  return list && list[tensor].address && list[tensor].type != kFloat32;
}

// Calls body(at, elements) for each vector of a span of a 16-bit tensor.
template <class Body>
ELEMENTWISE void for_narrow(const Span& s, Entry tensor, Body body) {
  const auto walk = [&](auto* first) INLINE {
    auto* const elements = first + s.start;
    for_vectors(s.count, [&](auto at) INLINE { body(at, elements); });
  };
  if (tensor.type == kHalf) return walk(static_cast<Half*>(tensor.address));
  walk(static_cast<BFloat16*>(tensor.address));
}

__attribute__((noinline)) void follow(const Span& s) {
  float* const master = s.elements<float>(0);
  for_narrow(s, s.job.mirror[s.tensor], [=](auto at, auto* mirror) INLINE {
    const F kept = at.load(master), seen = value_of(at.template read<H>(mirror), mirror);
    const auto changed = value_of(nearest(kept, mirror), mirror) != seen;
    if (__builtin_expect(signs((F)changed), 0)) at.store(master, changed ? seen : kept);
  });
}

__attribute__((noinline)) void reflect(const Span& s) {
  const float* const master = s.elements<float>(0);
  const Half* const grad = is_narrow(s.job.gradients, s.tensor)
                               ? static_cast<Half*>(s.job.gradients[s.tensor].address) + s.start
                               : nullptr;
  for_narrow(s, s.job.mirror[s.tensor], [=](auto at, auto* mirror) INLINE {
    // This piece is in the cache, so memory is free to bring the next.
    at.prefetch(master, kPiece), at.prefetch(mirror, kPiece);
    if (grad) at.prefetch(grad, kPiece);
    at.write(mirror, nearest(at.load(master), mirror));
  });
}

// Runs `kernel` on a span that has a 16-bit gradient, a mirror, or both. A whole piece takes
// `piece_bytes` of a message.
__attribute__((noinline)) void convert_around(const Span& s, void (*kernel)(const Span&),
                                              int piece_size, int64_t piece_bytes) {
  alignas(64) float widened[kTile];
  const bool mirrored = is_narrow(s.job.mirror, s.tensor);
  for (int done = 0; done < s.count; done += piece_size) {
    Span piece = {s.job, s.tensor, s.start + done,
                  s.count - done < piece_size ? s.count - done : piece_size,
                  s.offset + done / piece_size * piece_bytes, nullptr};
    if (is_narrow(s.job.gradients, s.tensor)) {
      for_narrow(piece, s.job.gradients[s.tensor], [&](auto at, auto* grad) INLINE {
        at.store(widened, value_of(at.template read<H>(grad), grad));
      });
      piece.widened = widened;
    }
    if (mirrored && s.job.operation != kReflect) follow(piece);
    kernel(piece);
    if (mirrored && s.job.operation != kFollow) reflect(piece);
  }
}

}  // namespace
}  // namespace compressed_optim
