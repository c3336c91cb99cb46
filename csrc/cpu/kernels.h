// What each operation does to one span. compressed_optim/kernels/interface.py describes them,
// and numbers their lists by the order of its arguments.
#pragma once

#include "compress.h"

namespace compressed_optim {
namespace {

template <class Value>
ELEMENTWISE void statistics_of(const Span& s, Value value) {
  static_assert(kStatisticsColumns == 32, "a row is a word");
  constexpr int kVectors = kStatisticsColumns / kLanes, kPart = kTile / kTileParts;
  constexpr int kHashedEvery = 32 / kTileParts * kStatisticsColumns;
  unsigned counter = sketch_key(s.job.seed, s.tensor) + static_cast<unsigned>(s.start / 32);
  F sketch[kVectors] = {}, squares[kVectors] = {};
  U random[kVectors] = {};
  const auto sweep = [&](auto load) INLINE {
    for (unsigned start = 0; start < kPart && start < static_cast<unsigned>(s.count);
         start += kStatisticsColumns) {
      if (start % kHashedEvery == 0) {
        for (U& word : random) word = mix(lane_numbers() + counter), counter += kLanes;
      }
#pragma GCC unroll 4
      for (int part = 0; part < kTileParts; ++part) {
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) {
          const F g = load((part * kPart + start) / 32, i * kLanes);
          sketch[i] += (F)((U)g ^ (random[i] & kSignBit));
          squares[i] += g * g;
          random[i] += random[i];
        }
      }
    }
  };
  if (s.count == kTile) {
    sweep([&](size_t word, int first) INLINE { return value(At<true>{word, first, kLanes}); });
  } else {
    sweep([&](size_t word, int first) INLINE {
      const int left = s.count - static_cast<int>(word) * 32 - first;
      if (left >= kLanes) return value(At<true>{word, first, kLanes});
      return left > 0 ? value(At<false>{word, first, left}) : F{};
    });
  }
  float* const report = reinterpret_cast<float*>(s.output());
  fold(sketch, kSketch, report);
  fold(squares, 1, report + kSketch);
}

void statistics(const Span& s) {
  const float* const grad = s.gradient(0);
  statistics_of(s, [=](auto at) INLINE {
    at.template prefetch<2>(grad, 256);
    return at.load(grad);
  });
}

void adamw_statistics(const Span& s) {
  const float* const param = s.elements<float>(0);
  const float* const grad = s.gradient(1);
  const float* const momentum = s.elements<float>(2);
  const float* const variance = s.elements<float>(3);
  const Coefficients c = s.coefficients();
  statistics_of(s, [=](auto at) {
    return adamw_direction(at.load(param), at.load(grad), at.load(momentum), at.load(variance), c);
  });
}

void update_statistics(const Span& s) {
  const float* const grad = s.gradient(0);
  const float* const variance = s.elements<float>(1);
  const BFloat16* const denominator = s.elements<BFloat16>(2);
  const Coefficients c = s.coefficients();
  statistics_of(s, [=](auto at) {
    return normalised_gradient(at.load(grad), at.load(variance), at.load(denominator), c);
  });
}

void adamw(const Span& s) {
  float* const param = s.elements<float>(0);
  const float* const grad = s.gradient(1);
  float* const momentum = s.elements<float>(2);
  float* const variance = s.elements<float>(3);
  float* const maximum = s.elements<float>(4);
  const Coefficients c = s.coefficients();
  for_vectors(s.count, [&](auto at) INLINE {
    const F p = at.load(param);
    const F g = at.load(grad) + p * c.l2;
    const F m = next_momentum(at.load(momentum) * c.beta1, g, c);
    F v = next_variance(at.load(variance), g, c);
    at.store(momentum, m);
    at.store(variance, v);
    if (maximum) at.store(maximum, v = larger(at.load(maximum), v));
    at.store(param, next_parameter(p, m / adam_denominator(v, c) * c.lr, c));
  });
}

template <class Residual>
void pack(const Span& s) {
  compress<Residual>(s, 1, [](const Span& block) INLINE {
    const float* const values = block.gradient(0);
    const Residual* const residual = block.elements<Residual>(1);
    return [=](auto at) INLINE { return at.load(values) + at.load(residual); };
  });
}

template <class Decayed>
ELEMENTWISE void pack_update_from(const Span& s, const Coefficients c, Decayed decayed_of) {
  const size_t floats = prefetch_bytes / sizeof(float), halves = prefetch_bytes / sizeof(Half);
  compress<Half>(s, 5, [=](const Span& block) INLINE {
    const float* const grad = block.gradient(0);
    float* const variance = block.elements<float>(1);
    const BFloat16* const denominator = block.elements<BFloat16>(2);
    const Half* const residual = block.elements<Half>(5);
    const auto decayed = decayed_of(block);
    return [=](auto at) INLINE {
      at.prefetch(grad, floats), at.prefetch(variance, floats);
      at.prefetch(denominator, halves), at.prefetch(residual, halves);
      const F g = at.load(grad);
      const F v = next_variance(at.load(variance), g, c);
      const F normalised = g / guarded_denominator(at.load(denominator), v, c);
      at.store(variance, v);
      return next_momentum(decayed(at), normalised, c) + at.load(residual);
    };
  });
}

void pack_update(const Span& s) {
  const Coefficients c = s.coefficients();
  const float beta1 = c.beta1;
  if (s.elements<Half>(4)) {
    pack_update_from(s, c, [=](const Span& block) INLINE {
      const Half* const last = block.elements<Half>(4);
      return [=](auto at) INLINE { return at.load(last) * beta1; };
    });
  } else {
    pack_update_from(s, c, [=](const Span& block) INLINE {
      const Packed last(block.packed(3), beta1);
      return [=](auto at) INLINE { return last.decode(at); };
    });
  }
}

void local_step(const Span& s) {
  float* const param = s.elements<float>(0);
  const float* const grad = s.gradient(1);
  float* const variance = s.elements<float>(2);
  const BFloat16* const denominator = s.elements<BFloat16>(3);
  Half* const update = s.elements<Half>(4);
  const Coefficients c = s.coefficients();
  const F limit = splat(kHalfLimit);
  for_vectors(s.count, [&](auto at) INLINE {
    const F g = at.load(grad);
    const F v = next_variance(at.load(variance), g, c);
    const F normalised = g / guarded_denominator(at.load(denominator), v, c);
    const F u = next_momentum(at.load(update) * c.beta1, normalised, c);
    at.store(variance, v);
    at.store(update, larger(smaller(u, limit), -limit));
    at.store(param, next_parameter(at.load(param), u * c.lr, c));
  });
}

void pack_pseudo_gradient(const Span& s) {
  const Coefficients c = s.coefficients();
  compress<Half>(s, 2, [=](const Span& block) INLINE {
    const float* const param = block.elements<float>(0);
    const float* const anchor = block.elements<float>(1);
    const Half* const residual = block.elements<Half>(2);
    return [=](auto at) INLINE {
      return pseudo_gradient(at.load(param), at.load(anchor), c) + at.load(residual);
    };
  });
}

void average(const Span& s) {
  compress<Half>(s, 0, [](const Span& block) INLINE {
    const Packed own(block.input(block.job.rank));
    const Half* const residual = block.elements<Half>(0);
    return [=](auto at) INLINE { return own.decode(at) + at.load(residual); };
  });
}

void unpack(const Span& s) {
  for (int number = 0; number < s.blocks(); ++number) {
    const Span block = s.block(number);
    float* const values = block.elements<float>(0);
    const Packed packed(block.input());
    for_vectors(block.count, [&](auto at) INLINE { at.store(values, packed.decode(at)); });
  }
}

// Moves a span by filter_of(block)(at, step).
template <class Filter>
ELEMENTWISE void apply_filtered(const Span& s, Filter filter_of) {
  const Coefficients c = s.coefficients();
  const auto mover = [&](int number) INLINE {
    const Span block = s.block(number);
    float* const param = block.elements<float>(0);
    const Packed step(block.input(), c.lr);
    return [=, filter = filter_of(block)](auto at) INLINE {
      at.store(param, next_parameter(at.load(param), filter(at, step.decode(at)), c));
    };
  };
  // As in the statistics, the four parts of the span advance together.
  const int part = s.count / kBlock / 4;
  for (int n = 0; n < part; ++n) {
    const auto a = mover(n), b = mover(n + part), d = mover(n + 2 * part), e = mover(n + 3 * part);
    for (size_t word = 0; word < kBlock / 32; ++word) {
      for_word(word, a), for_word(word, b), for_word(word, d), for_word(word, e);
    }
  }
  for (int n = 4 * part; n < s.blocks(); ++n) for_vectors(s.block(n).count, mover(n));
}

void apply_update(const Span& s) {
  if (s.job.lists[2] && s.job.lists[2][s.tensor]) {
    apply_filtered(s, [](const Span& block) INLINE {
      return [mask = Mask(block.packed(2))](auto at, F x) INLINE { return mask.clear(at, x); };
    });
  } else {
    apply_filtered(s, [](const Span&) INLINE { return [](auto, F x) INLINE { return x; }; });
  }
  if (s.job.lists[1][s.tensor]) __builtin_memcpy(s.packed(1), s.input(), s.packed_bytes());
}

// Sets the bits of `found` that are set in `mask`, and whose values are not zero.
ELEMENTWISE uint32_t mark_nonzero(const float* values, int count, Mask mask, UnalignedWord* found) {
  uint32_t any = 0;
  for (size_t word = 0; word < static_cast<size_t>(count + 31) / 32; ++word) {
    if (!mask.words[word]) continue;
    uint32_t bits = 0;
    const auto mark = [&](auto at) INLINE {
      at.template prefetch<2>(values, kBlock);
      bits |= signs((F)(at.load(values) != 0.0f)) << at.first;
    };
    if (const int left = count - static_cast<int>(word) * 32; left >= 32) {
      for_word(word, mark);
    } else {
      for (int first = 0; first < left; first += kLanes) {
        mark(At<false>{word, first, left - first < kLanes ? left - first : kLanes});
      }
    }
    any |= found[word] |= bits & mask.words[word];
  }
  return any;
}

void find_nonzero(const Span& s) {
  __builtin_memset(s.output(), 0, s.packed_bytes());
  for (int number = 0; number < s.blocks(); ++number) {
    const Span block = s.block(number);
    const Mask mask(block.packed(2));
    uint32_t masked = 0, found = 0;
    for (int word = 0; word < (block.count + 31) / 32; ++word) masked |= mask.words[word];
    if (!masked) continue;
    UnalignedWord* const out = reinterpret_cast<UnalignedWord*>(block.output());
    const float* const sources[] = {block.gradient(0), block.elements<float>(1)};
    for (const float* values : sources) {
      if (values) found |= mark_nonzero(values, block.count, mask, out + 1);
    }
    out[0] = kAnyMasked | (found ? kAnyFound : 0u);
  }
}

void pack_variance(const Span& s) {
  const float* const grad = s.gradient(0);
  const float* const variance = s.elements<float>(1);
  BFloat16* const out = reinterpret_cast<BFloat16*>(s.output());
  const Coefficients c = s.coefficients();
  for_vectors(s.count, [&](auto at) INLINE {
    const F g = grad ? at.load(grad) : F{};
    at.store(out, next_variance(at.load(variance), g, c));
  });
}

void average_variance(const Span& s) {
  BFloat16* const out = reinterpret_cast<BFloat16*>(s.output());
  const Coefficients c = s.coefficients();
  const float weight = 1.0f / static_cast<float>(s.job.replicas);
  for_vectors(s.count, [&](auto at) INLINE {
    F mean = {};
    for (int64_t replica = 0; replica < s.job.replicas; ++replica) {
      mean += at.load(reinterpret_cast<const BFloat16*>(s.input(replica))) * weight;
    }
    at.store(out, adam_denominator(mean, c));
  });
}

void collect(const Span& s) {
  const float* const values = s.gradient(0);
  float* const out = reinterpret_cast<float*>(s.output());
  if (!values) {
    __builtin_memset(out, 0, s.count * sizeof(float));
  } else if (!s.job.coefficients) {
    __builtin_memcpy(out, values, s.count * sizeof(float));
  } else {
    const float gain = s.coefficients().momentum_gain;
    for_vectors(s.count, [&](auto at) INLINE { at.store(out, at.load(values) * gain); });
  }
}

template <class T>
void store(const Span& s) {
  __builtin_memcpy(s.elements<T>(0), s.input(), s.count * sizeof(T));
}

void store_bits(const Span& s) { __builtin_memcpy(s.packed(0), s.input(), s.packed_bytes()); }

}  // namespace
}  // namespace compressed_optim
