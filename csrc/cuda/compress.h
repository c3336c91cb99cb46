// Blocks in the one-bit format, and how floats become signs, scales and residuals.
#pragma once

#include "job.h"

namespace compressed_optim {

// A word on the wire has a nibble from each of 8 lanes; a lane has a nibble for each of 8 rows.
// This turns either into the other: it transposes the nibbles of each 8 lanes.
DEVICE unsigned transposed(unsigned nibbles) {
#pragma unroll
  for (int distance = 4; distance; distance /= 2) {
    const unsigned low = distance == 4 ? 0x0000ffffu : distance == 2 ? 0x00ff00ffu : 0x0f0f0f0fu;
    const unsigned other = __shfl_xor_sync(kAllLanes, nibbles, distance);
    nibbles = lane() & distance ? (nibbles & ~low) | (other >> 4 * distance & low)
                                : (nibbles & low) | (other << 4 * distance & ~low);
  }
  return nibbles;
}

// Words of a message, which Python has found to be aligned.
struct InMessage {
  static DEVICE unsigned read(const Byte* at) {
    return *global(reinterpret_cast<const unsigned*>(at));
  }
  static DEVICE void write(Byte* at, unsigned word) {
    *global(reinterpret_cast<unsigned*>(at)) = word;
  }
};

// Words of a tensor of bytes, which can start anywhere.
struct InTensor {
  static DEVICE bool aligned(const Byte* at) {
    return reinterpret_cast<unsigned long long>(at) % 4 == 0;
  }
  static DEVICE unsigned read(const Byte* at) {
    if (aligned(at)) return InMessage::read(at);
    unsigned word = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) word |= static_cast<unsigned>(*global(at + n)) << 8 * n;
    return word;
  }
  static DEVICE void write(Byte* at, unsigned word) {
    if (aligned(at)) return InMessage::write(at, word);
#pragma unroll
    for (int n = 0; n < 4; ++n) *global(at + n) = static_cast<Byte>(word >> 8 * n);
  }
};

// A lane's share of a block in the one-bit format: the scale, and one word as it is on the wire.
struct Packed {
  unsigned scale;
  unsigned word;

  static DEVICE int word_number() { return lane() % kRows * kAcross + lane() / kRows; }
  static DEVICE int word_offset() { return kScaleBytes + 4 * word_number(); }

  template <class Memory>
  static DEVICE Packed load(const Byte* block, int count) {
    const bool exists = 32 * word_number() < count;
    return {Memory::read(block), exists ? Memory::read(block + word_offset()) : 0u};
  }

  template <class Memory>
  DEVICE void store(Byte* block, int count) const {
    if (lane() == 0) Memory::write(block, scale);
    if (32 * word_number() < count) Memory::write(block + word_offset(), word);
  }

  // The whole warp calls this together.
  DEVICE Values decode(float factor = 1.0f) const {
    const float size = __uint_as_float(scale) * factor;
    const unsigned signs = transposed(word);
    Values x;
    FOR_VALUES(i) x[i] = flipped(size, signs, i);
    return x;
  }
};

// The other ranks' messages for a block, added in rank order.
DEVICE Values sum_of_others(const Block& b) {
  const auto other = [&](long long n) {
    return Packed::load<InMessage>(b.input(n + (n >= b.job.rank)), b.count);
  };
  Values sum;
  FOR_VALUES(i) sum[i] = -0.0f;  // which, unlike +0, changes nothing that is added to it
  Packed next = other(0);
#pragma unroll 1
  for (long long n = 1; n < b.job.replicas; ++n) {
    const Packed message = next;
    if (n + 1 < b.job.replicas) next = other(n);
    const Values x = message.decode();
    FOR_VALUES(i) sum[i] += x[i];
  }
  return sum;
}

DEVICE float root_mean_square(const Values& x, int count) {
  static_assert(kAcross == 4, "the last two folds are written out");
  float columns[kAcross] = {};
  FOR_VALUES(i) columns[i % kAcross] += x[i] * x[i];
#pragma unroll
  for (int n = 0; n < kAcross; ++n) columns[n] = fold_lanes(columns[n]);
  const float total = (columns[0] + columns[2]) + (columns[1] + columns[3]);
  return root(total / static_cast<float>(count));
}

// Sends `x`, with the other ranks' messages added if the job has any, and keeps what that loses.
template <class Residual>
DEVICE void compress(const Block& b, Values x, const Elements<Residual>& residual) {
  constexpr float kLimit = sizeof(Residual) == sizeof(Half) ? kHalfLimit : kFloatLimit;
  constexpr unsigned kInfinity = 0x7f800000u, kNan = 0x7fc00000u;
  if (b.job.replicas > 1) {
    const Values others = sum_of_others(b);
    FOR_VALUES(i) x[i] += others[i];
  }
  if (b.count < kBlock) {
    FOR_VALUES(i) x[i] = lane() * kAcross + place(i) < b.count ? x[i] : 0.0f;
  }
  const float scale = root_mean_square(x, b.count);
  if (!(scale < __uint_as_float(kInfinity))) {
    return Packed{kNan, 0u}.store<InMessage>(b.output(), b.count);
  }
  unsigned signs = 0;
  FOR_VALUES(i) {
    signs |= __float_as_uint(x[i]) >> 31 << i;
    x[i] = fminf(fmaxf(x[i] - copysignf(scale, x[i]), -kLimit), kLimit);
  }
  residual.store(x);
  const Packed sent = {__float_as_uint(scale * b.weight()), transposed(signs)};
  sent.store<InMessage>(b.output(), b.count);
}

}  // namespace compressed_optim
