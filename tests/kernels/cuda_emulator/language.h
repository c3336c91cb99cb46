// CUDA C++, as far as the kernels use it, for a host compiler. It is included ahead of them.
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#define DEVICE inline
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __shared__ static  // thread blocks run one at a time

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

namespace emulator {
// Waits for the whole warp to reach `line`, and returns every lane's value.
const unsigned long long* meet_warp(unsigned mask, unsigned long long value, int line);
void meet_block(int line);
// Ends the launch with an error unless the bytes are aligned, and the job's own.
void check_access(const void* address, size_t size, size_t alignment);

template <class To, class From>
To bits_as(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(line); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const auto bits = emulator::bits_as<unsigned long long>(value);
  const auto* values = emulator::meet_warp(mask, bits, line);
  return emulator::bits_as<T>(values[threadIdx.x % 32 ^ distance]);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const auto* votes = emulator::meet_warp(mask, vote, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= static_cast<unsigned>(votes[lane]) << lane;
  return ballot;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }

// A GPU's arithmetic makes only one NaN, and not the host's. No result may rely on the host's.
inline unsigned __float_as_uint(float x) {
  return x == x ? emulator::bits_as<unsigned>(x) : 0x7fffffffu;
}

// In place of the first part of csrc/cuda/device.h.
template <class T>
T* global(T* address) {
  emulator::check_access(address, sizeof(T), alignof(T));
  return address;
}

#ifdef __aarch64__
using Binary16 = __fp16;
#else
using Binary16 = _Float16;
#endif
inline float from_half(unsigned short bits) { return emulator::bits_as<Binary16>(bits); }
inline unsigned short to_half(float x) {
  return emulator::bits_as<unsigned short>(static_cast<Binary16>(x));
}
