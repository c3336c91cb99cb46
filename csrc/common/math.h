// The per-element mathematics. F is a float or a vector of them, and U is its unsigned twin.
//
// The including file defines ELEMENTWISE (the function qualifiers), root(F), larger(F, F), and
// all_negative(F), which looks at sign bits.
// Each operation rounds once, in the order written, as in compressed_optim/kernels/reference.py.
#pragma once

#include "format.h"

namespace compressed_optim {

template <class F>
ELEMENTWISE F next_variance(F variance, F grad, const Coefficients& c) {
  return variance * c.beta2 + grad * grad * c.variance_gain;
}

// `decayed` is beta1 times the last momentum: for bits, that costs one product per block.
template <class F>
ELEMENTWISE F next_momentum(F decayed, F grad, const Coefficients& c) {
  return decayed + grad * c.momentum_gain;
}

template <class F>
ELEMENTWISE F adam_denominator(F variance, const Coefficients& c) {
  return root(variance * c.variance_scale) + c.eps;
}

// However stale the shared denominator is, the shared variance is at least this rank's share.
template <class F>
ELEMENTWISE F guarded_denominator(F shared, F variance, const Coefficients& c) {
  const F share = variance * c.share;
  // Saves most roots, and changes no result: the square of a bfloat16 is exact.
  if (__builtin_expect(all_negative(share - shared * shared), 1)) return shared;
  return larger(shared, root(share));
}

// Likewise, `step` is lr times the direction.
template <class F>
ELEMENTWISE F next_parameter(F parameter, F step, const Coefficients& c) {
  return parameter * c.decay - step;
}

// Rounds a finite float's bits to the nearest bfloat16, ties to even.
template <class U>
ELEMENTWISE U bfloat16_bits(U bits) {
  return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

template <class U>
ELEMENTWISE U mix(U x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

ELEMENTWISE unsigned sketch_key(unsigned seed, unsigned tensor) { return mix(mix(seed) + tensor); }

}  // namespace compressed_optim
