// One call of a kernel, as Python hands it over. compressed_optim/kernels/native.py checks it.
#pragma once

#include <stdint.h>

#include "../common/format.h"

namespace compressed_optim {

// In the order of Operation in jobs.py.
enum Operation : int64_t {
  kStatistics,
  kAdamW,
  kPackFloat,
  kPackHalf,
  kPackUpdate,
  kUnpack,
  kApplyUpdate,
  kPackVariance,
  kAverageVariance,
  kStoreBFloat16,
  kStoreFloat,
  kCollect,
  kAdamWStatistics,
  kUpdateStatistics,
  kLocalStep,
  kPackPseudoGradient,
  kFollow,
  kReflect,
  kAverage,
  kStoreBits,
  kFindNonzero,
};

// One tensor of a list whose types vary.
struct Entry {
  void* address;
  Type type;
};

// Every field is 64 bits wide, so that Python can write a job as an array of integers.
struct Job {
  Operation operation;
  int64_t threads;
  int64_t slice_count;
  int64_t replicas;  // messages in `input`, back to back
  int64_t stride;  // bytes in each of them
  int64_t rank;    // the message that would be this rank's own
  int64_t seed;
  const Slice* slices;
  const Coefficients* coefficients;  // by tensor
  const uint8_t* input;
  uint8_t* output;
  const Entry* gradients;  // the list of gradients again, if any of them has 16 bits
  const Entry* mirror;     // of the first list, if it has one
  void* const* lists[kMaxLists];  // each holds one pointer per tensor
};

static_assert(sizeof(Job) == 8 * (13 + kMaxLists), "the kernels need a 64-bit platform");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire format is little-endian");

// How far ahead the packing kernel prefetches. The program that links the kernels defines it.
extern const uint64_t prefetch_bytes;

void run_portable(const Job& job);
void run_avx2(const Job& job);
void run_avx512(const Job& job);
void run_neon(const Job& job);

}  // namespace compressed_optim
