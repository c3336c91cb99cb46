// What the kernels need of the GPU beyond CUDA C++ itself. They include none of CUDA's headers,
// so that NVRTC alone compiles them. The tests' emulator has its own version of the first part.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__

// Every access to global memory. Of a pointer that came from a table, the compiler could not
// otherwise tell which memory it is in.
template <class T>
DEVICE T* global(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

DEVICE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

#define ELEMENTWISE DEVICE

namespace compressed_optim {

using Byte = unsigned char;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr unsigned kSignBit = 0x80000000u;

DEVICE int lane() { return threadIdx.x % kWarp; }
DEVICE int warp() { return threadIdx.x / kWarp; }

DEVICE float root(float x) { return sqrtf(x); }
DEVICE float larger(float a, float b) { return a > b ? a : b; }
DEVICE bool all_negative(float x) { return x < 0.0f; }

// `x`, negated if bit `index` of `bits` is set.
DEVICE float flipped(float x, unsigned bits, int index) {
  return __uint_as_float(__float_as_uint(x) ^ (bits << (31 - index) & kSignBit));
}

// Adds the lanes' values in halves until `keep` sums are left. Lane i gets sum i % keep.
template <class T>
DEVICE T fold_lanes(T x, int keep = 1) {
#pragma unroll
  for (int half = kWarp / 2; half >= keep; half /= 2) x += __shfl_xor_sync(kAllLanes, x, half);
  return x;
}

}  // namespace compressed_optim

#include "../common/math.h"
