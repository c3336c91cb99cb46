// GCC vector types, LANES wide. Each instruction set's file adds, on top of these:
//
//   F root(F), larger(F, F), smaller(F, F)
//   U widen(H);  H narrow(U)             16-bit integers to 32 and back
//   F from_half(H);  H to_half(F)        finite values in float16's range only
//   unsigned signs(F)                    the lanes' sign bits, lane 0 lowest
//   F with_signs(float, word, first)     negative in the lanes whose bits, from `first`, are set
//
// All of it has internal linkage: the linker must never pick one file's AVX-512 copy of a
// function for another file.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define ELEMENTWISE static inline __attribute__((always_inline))

namespace compressed_optim {

constexpr int kLanes = LANES;
constexpr uint32_t kSignBit = 0x80000000u;

typedef float F __attribute__((vector_size(4 * LANES)));
typedef uint32_t U __attribute__((vector_size(4 * LANES)));
typedef uint16_t H __attribute__((vector_size(2 * LANES)));

// Subtracting zero, unlike adding it, keeps the sign of a zero.
ELEMENTWISE F splat(float value) { return value - F{}; }

ELEMENTWISE U lane_numbers() {
  U numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

}  // namespace compressed_optim
