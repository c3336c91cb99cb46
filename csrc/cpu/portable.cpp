// The kernels for any processor, in 128-bit vectors with no intrinsics.
#define LANES 4
#include "vector.h"

namespace compressed_optim {

ELEMENTWISE U choose(U mask, U yes, U no) { return (yes & mask) | (no & ~mask); }

ELEMENTWISE F root(F x) {
  return F{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]),
           __builtin_sqrtf(x[3])};
}
ELEMENTWISE F larger(F a, F b) { return a > b ? a : b; }
ELEMENTWISE F smaller(F a, F b) { return a < b ? a : b; }
ELEMENTWISE U widen(H x) { return __builtin_convertvector(x, U); }
ELEMENTWISE H narrow(U x) { return __builtin_convertvector(x, H); }

// The exponents' biases differ by 112. A subnormal float16 counts steps of 2^-24, and so does
// the mantissa of a float in [0.5, 1): adding 0.5 rounds to one, and subtracting it reads one.
constexpr uint32_t kRebias = 112u << 23;
constexpr float kSmallestNormalHalf = 0x1p-14f;

ELEMENTWISE F from_half(H x) {
  const U bits = widen(x), magnitude = bits & 0x7fffu;
  const F normal = (F)((magnitude << 13) + kRebias);
  const F subnormal = (F)(magnitude + (U)splat(0.5f)) - 0.5f;
  const U is_subnormal = (U)(normal < kSmallestNormalHalf);
  return (F)(choose(is_subnormal, (U)subnormal, (U)normal) | ((bits << 16) & kSignBit));
}

ELEMENTWISE H to_half(F x) {
  const U magnitude = (U)x & ~kSignBit;
  const U normal = (magnitude - kRebias + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const U subnormal = (U)((F)magnitude + 0.5f) - (U)splat(0.5f);
  const U is_subnormal = (U)((F)magnitude < kSmallestNormalHalf);
  return narrow(choose(is_subnormal, subnormal, normal) | (((U)x & kSignBit) >> 16));
}

ELEMENTWISE unsigned signs(F x) {
  typedef uint64_t Pairs __attribute__((vector_size(16)));
  const Pairs pairs = (Pairs)(((U)x >> 31) * U{1, 2, 4, 8});
  const uint64_t both = pairs[0] | pairs[1];
  return static_cast<unsigned>(both | both >> 32);
}

ELEMENTWISE F with_signs(float x, uint32_t word, int first) {
  const U lanes = U{1, 2, 4, 8} << first;
  return (F)((U)splat(x) ^ ((U)(((U{} + word) & lanes) == lanes) & kSignBit));
}

}  // namespace compressed_optim

#include "run.h"

void compressed_optim::run_portable(const Job& job) { run(job); }
