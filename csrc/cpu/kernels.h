// What each operation does to one span. compressed_optim/kernels/interface.py describes them,
// and numbers their columns by the order of its arguments.
#pragma once

#include "access.h"

namespace compressed_optim {
namespace {

// A block's values on their way to the wire.
struct Scratch {
  F vectors[kBlock / kLanes];

  template <class Place>
  INLINE F& operator[](Place at) {
    return vectors[static_cast<unsigned>(at.index) / kLanes];
  }
};

// The root mean square of the first `count` values. Clears the rest of their last row.
ELEMENTWISE float block_scale(Scratch& x, int count) {
  const int rows = (count + kColumns - 1) / kColumns;
  if (count % kColumns) {
    __builtin_memset(reinterpret_cast<float*>(x.vectors) + count, 0,
                     (rows * kColumns - count) * sizeof(float));
  }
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

// Writes x to the span's output as signs and a scale, and what that loses to `residual`.
template <class Residual, class Prefetch>
ELEMENTWISE void compress(const Span& s, Scratch& x, Residual* residual, Prefetch prefetch) {
  float scale = block_scale(x, s.count);
  uint8_t* const bits = s.output() + kScaleBytes;
  if (__builtin_isfinite(scale)) {
    __builtin_memset(s.output() + s.packed_bytes() - 4, 0, 4);
    for_vectors(s.count, [&](auto at) INLINE {
      const F value = x[at];
      prefetch(at);
      at.store_signs(bits, signs(value));
      at.store(residual, value - (F)((U)splat(scale) | ((U)value & kSignBit)));
    });
  } else {
    scale = __builtin_nanf("");
    __builtin_memset(bits, 0, s.packed_bytes() - kScaleBytes);
  }
  __builtin_memcpy(s.output(), &scale, kScaleBytes);
}

void survey(const Span& s) {
  constexpr int kRows = 4, kStep = kRows * kColumns;
  const float* const grad = s.elements<float>(0);
  const unsigned key = sketch_key(s.job.seed, s.tensor);
  F sketch[kRowVectors] = {}, squares[kRowVectors] = {};
  U random[kRowVectors];
  float padded[kStep];
  for (int done = 0; done < s.count; done += kStep) {
    if (done % (kSignRows * kColumns) == 0) {
      const unsigned first = key + static_cast<unsigned>((s.start + done) / kSignRows);
      for (int i = 0; i < kRowVectors; ++i) random[i] = mix(lane_numbers() + (first + i * kLanes));
    }
    const float* rows = grad + done;
    if (s.count - done < kStep) {
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, rows, (s.count - done) * sizeof(float));
      rows = padded;
    }
    for (int i = 0; i < kRowVectors; ++i) {
      F sum = sketch[i], square = squares[i];
      U word = random[i];
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        At<true>{(i * kRows + row) * kLanes, kLanes}.prefetch(rows);
        const F g = At<true>{row * kColumns + i * kLanes, kLanes}.load(rows);
        sum += (F)((U)g ^ (word & kSignBit));
        square += g * g;
        word += word;
      }
      sketch[i] = sum, squares[i] = square, random[i] = word;
    }
  }
  float* const report = reinterpret_cast<float*>(s.output());
  fold(sketch, kSketch, report);
  fold(squares, 1, report + kSketch);
}

void adamw(const Span& s) {
  float* const param = s.elements<float>(0);
  const float* const grad = s.elements<float>(1);
  float* const momentum = s.elements<float>(2);
  float* const variance = s.elements<float>(3);
  const Coefficients c = s.coefficients();
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(param), at.prefetch(grad), at.prefetch(momentum), at.prefetch(variance);
    const F g = at.load(grad) * c.grad_scale;
    const F m = next_momentum(at.load(momentum), g, c);
    const F v = next_variance(at.load(variance), g, c);
    const F p = next_parameter(at.load(param), m / adam_denominator(v, c), c);
    at.store(momentum, m);
    at.store(variance, v);
    at.store(param, p);
  });
}

template <class Residual>
void pack(const Span& s) {
  const float* const values = s.elements<float>(0);
  Residual* const residual = s.elements<Residual>(1);
  Scratch x;
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(residual);
    x[at] = at.load(values) + at.load(residual);
  });
  compress(s, x, residual, [&](auto at) INLINE { at.prefetch(values); });
}

template <class LastUpdate>
ELEMENTWISE void pack_update_after(const Span& s, LastUpdate last_update) {
  const float* const grad = s.elements<float>(0);
  float* const variance = s.elements<float>(1);
  const BFloat16* const denominator = s.elements<BFloat16>(2);
  Half* const residual = s.elements<Half>(5);
  const Coefficients c = s.coefficients();
  Scratch x;
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(grad), at.prefetch(variance);
    const F g = at.load(grad) * c.grad_scale;
    const F v = next_variance(at.load(variance), g, c);
    const F normalised = g / guarded_denominator(at.load(denominator), v, c);
    x[at] = next_momentum(last_update(at), normalised, c) + at.load(residual);
    at.store(variance, v);
  });
  compress(s, x, residual,
           [&](auto at) INLINE { at.prefetch(denominator), at.prefetch(residual); });
}

void pack_update(const Span& s) {
  if (const float* floats = s.elements<float>(4)) {
    pack_update_after(s, [&](auto at) INLINE { return at.load(floats); });
  } else {
    const Packed last(s.packed(3));
    pack_update_after(s, [&](auto at) INLINE { return last.decode(at); });
  }
}

template <class Residual>
void repack(const Span& s) {
  Residual* const residual = s.elements<Residual>(0);
  const float weight = 1.0f / static_cast<float>(s.job.peers);
  const auto weighted = [&](int64_t peer) {
    Packed block(s.input(peer));
    block.scale *= weight;
    return block;
  };
  Scratch x;
  // The first sweep takes one peer or two, so that every later sweep can take two.
  int64_t peer = 2 - s.job.peers % 2;
  const Packed first = weighted(0), second = weighted(peer - 1);
  const bool both = peer == 2;
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(residual);
    const F sum = at.load(residual) + first.decode(at);
    x[at] = both ? sum + second.decode(at) : sum;
  });
  for (; peer < s.job.peers; peer += 2) {
    const Packed a = weighted(peer), b = weighted(peer + 1);
    for_vectors(s.count, [&](auto at) INLINE { x[at] = x[at] + a.decode(at) + b.decode(at); });
  }
  compress(s, x, residual, [](auto) {});
}

void unpack(const Span& s) {
  float* const values = s.elements<float>(0);
  const Packed block(s.input());
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(values);
    at.store(values, block.decode(at));
  });
}

void apply_update(const Span& s) {
  float* const param = s.elements<float>(0);
  const Packed update(s.input());
  const Coefficients c = s.coefficients();
  for_vectors(s.count, [&](auto at) INLINE {
    at.prefetch(param);
    at.store(param, next_parameter(at.load(param), update.decode(at), c));
  });
  __builtin_memcpy(s.packed(1), s.input(), s.packed_bytes());
}

void pack_variance(const Span& s) {
  const float* const grad = s.elements<float>(0);
  const float* const variance = s.elements<float>(1);
  BFloat16* const out = reinterpret_cast<BFloat16*>(s.output());
  const Coefficients c = s.coefficients();
  for_vectors(s.count, [&](auto at) INLINE {
    const F g = grad ? at.load(grad) * c.grad_scale : F{};
    at.store(out, next_variance(at.load(variance), g, c));
  });
}

void average_variance(const Span& s) {
  BFloat16* const out = reinterpret_cast<BFloat16*>(s.output());
  const Coefficients c = s.coefficients();
  const float weight = 1.0f / static_cast<float>(s.job.peers);
  Scratch mean = {};
  for (int64_t peer = 0; peer < s.job.peers; ++peer) {
    const BFloat16* const variance = reinterpret_cast<const BFloat16*>(s.input(peer));
    for_vectors(s.count, [&](auto at) INLINE { mean[at] += at.load(variance) * weight; });
  }
  for_vectors(s.count, [&](auto at) INLINE { at.store(out, adam_denominator(mean[at], c)); });
}

void store_denominator(const Span& s) {
  __builtin_memcpy(s.elements<BFloat16>(0), s.input(), s.count * sizeof(BFloat16));
}

}  // namespace
}  // namespace compressed_optim
