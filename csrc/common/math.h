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
  return root(variance * c.variance_scale + c.inner_eps) + c.eps;
}

// However stale the shared denominator is, the shared variance is at least this rank's part.
template <class F>
ELEMENTWISE F guarded_denominator(F shared, F variance, const Coefficients& c) {
  const F least = variance * c.floor_scale;
  // Saves most roots, and changes no result: the square of a bfloat16 is exact.
  if (__builtin_expect(all_negative(least - shared * shared), 1)) return shared;
  return larger(shared, root(least));
}

// The direction of the exact step that is to come, with LAMB's decay.
template <class F>
ELEMENTWISE F adamw_direction(F parameter, F grad, F momentum, F variance, const Coefficients& c) {
  const F next = next_momentum(momentum * c.beta1, grad, c);
  return next / adam_denominator(next_variance(variance, grad, c), c) * c.lr + parameter * c.l2;
}

// The gradient as the compressed step that is to come will normalise it. The tiny term is for the
// padding of a tile, which would otherwise divide zero by zero.
template <class F>
ELEMENTWISE F normalised_gradient(F grad, F variance, F shared, const Coefficients& c) {
  return grad / (guarded_denominator(shared, next_variance(variance, grad, c), c) + 0x1p-126f);
}

// How far a parameter has come from its anchor, as a direction.
template <class F>
ELEMENTWISE F pseudo_gradient(F parameter, F anchor, const Coefficients& c) {
  return (anchor * c.decay - parameter) * c.momentum_gain;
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
