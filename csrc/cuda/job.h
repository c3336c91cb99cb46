// One launch, as compressed_optim/kernels/cuda.py hands it over, and each warp's part in it.
#pragma once

#include "access.h"

namespace compressed_optim {

constexpr int kWarps = 4;  // in a thread block
constexpr int kThreads = kWarps * kWarp;

// Every field is 64 bits wide, so that Python can write a job as an array of integers.
// A unit of work is a block of elements, or for statistics a tile.
struct Job {
  long long slice_count;
  long long units;
  long long unit_bytes;  // that a whole unit takes in a message
  long long replicas;    // messages in `input`, back to back
  long long stride;      // bytes in each of them
  long long rank;        // the message that would be this rank's own
  long long seed;
  const Slice* slices;
  const long long* first_unit;       // of each slice, and then `units`
  const Coefficients* coefficients;  // by tensor
  Byte* input;
  Byte* output;
  const Entry* mirror;            // of the first list, if it has one
  const Entry* lists[kMaxLists];  // each has an entry per tensor
};

static_assert(sizeof(Job) == 8 * (13 + kMaxLists), "as _JOB in cuda.py");

// The slice that holds a unit. Each round, the lanes try 32 places at once.
DEVICE int find_slice(const Job& job, long long unit) {
  int first = 0;
  for (int left = static_cast<int>(job.slice_count); left > 1;) {
    const int step = (left + kWarp - 1) / kWarp, tried = lane() * step;
    const bool begun = tried < left && *global(job.first_unit + first + tried) <= unit;
    const int skipped = (__popc(__ballot_sync(kAllLanes, begun)) - 1) * step;
    first += skipped;
    left = left - skipped < step ? left - skipped : step;
  }
  return first;
}

// Up to kElements of one tensor. All the lanes of a warp have the same unit.
template <int kElements>
struct Unit {
  const Job& job;
  long long tensor;
  long long start;
  long long offset;
  int count;

  DEVICE Unit(const Job& launched, long long number) : job(launched) {
    const int found = find_slice(job, number);
    const Slice slice = *global(job.slices + found);
    const long long before = number - *global(job.first_unit + found);
    const long long left = slice.count - before * kElements;
    tensor = slice.tensor;
    start = slice.start + before * kElements;
    offset = slice.offset + before * job.unit_bytes;
    count = left < kElements ? static_cast<int>(left) : kElements;
  }

  template <int kMore>
  DEVICE Unit(const Unit<kMore>& whole, int first, int elements)
      : job(whole.job), tensor(whole.tensor), start(whole.start + first), offset(0), count(elements) {}

  DEVICE Entry entry(int list) const { return *global(job.lists[list] + tensor); }
  DEVICE Coefficients coefficients() const { return *global(job.coefficients + tensor); }
  DEVICE Byte* input(long long replica = 0) const {
    return job.input + replica * job.stride + offset;
  }
  DEVICE Byte* output() const { return job.output + offset; }
  // Of each rank in a mean.
  DEVICE float weight() const {
    return job.replicas ? 1.0f / static_cast<int>(job.replicas) : 1.0f;
  }
};

// What a warp works on.
struct Block : Unit<kBlock> {
  DEVICE Block(const Job& launched, long long number) : Unit(launched, number) {}
  // Part of a tile, which has no place in a message.
  DEVICE Block(const Unit<kTile>& tile, int first, int elements) : Unit(tile, first, elements) {}

  // This block of a list's tensor. If the list has no such tensor, it reads as zeros.
  template <class T>
  DEVICE Elements<T> elements(int list) const {
    Byte* const first = entry(list).address;
    return {first ? first + start * sizeof(T) : nullptr, first ? count : 0};
  }
  DEVICE Gradients gradients(int list) const { return Gradients(entry(list), start, count); }
  DEVICE Mirror mirror() const {
    const Entry own = job.mirror ? *global(job.mirror + tensor) : Entry{};
    return {own.address ? own.address + 2 * start : nullptr, count, own.type};
  }
  // This block of a list in the one-bit format; null if the list has no such tensor.
  DEVICE Byte* packed(int list) const {
    Byte* const first = entry(list).address;
    return first ? first + start / kBlock * kBlockBytes : nullptr;
  }

  template <class T>
  DEVICE Elements<T> received(long long replica = 0) const {
    return {input(replica), count};
  }
  template <class T>
  DEVICE Elements<T> sent() const {
    return {output(), count};
  }
};

DEVICE long long warp_number() { return static_cast<long long>(blockIdx.x) * kWarps + warp(); }

}  // namespace compressed_optim
