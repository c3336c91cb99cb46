// Statistics. A tile's sums are only 32 columns wide, too few loads to keep memory busy. So a
// thread block takes a tile: each warp copies one of its parts to shared memory, a block at a
// time, and while the next blocks are on their way, two of the warps add in the fixed order.
#pragma once

#include "job.h"

namespace compressed_optim {

static_assert(kWarps == kTileParts && kStatisticsColumns == kWarp, "warp = part, lane = column");

constexpr int kReport = kSketch + 1;
constexpr int kPart = kTile / kTileParts;
constexpr int kRowsPerHash = 32 / kTileParts;
constexpr int kHashesPerBlock = kBlock / kStatisticsColumns / kRowsPerHash;

struct alignas(16) Staged {
  float parts[kTileParts][kBlock];

  DEVICE void put(const Values& x) {
    FOR_VALUES(i) parts[warp()][lane() * kAcross + place(i)] = x[i];
  }
  // This lane's column of the `n`th of the 32 rows that share a hash.
  DEVICE float get(int hash, int n) const {
    return parts[n % kTileParts][(hash * kRowsPerHash + n / kTileParts) * kStatisticsColumns + lane()];
  }
};

// Up to a block of the values to sum, which `formula` works out from the tile's tensors.
template <class Formula>
struct Derived {
  Formula formula;

  DEVICE Raw load() const {
    const Values x = formula();
    Raw raw = {};
    FOR_VALUES(i) raw.add<Float32>(i, Float32::narrow(x[i]));
    return raw;
  }
  DEVICE Values widen(const Raw& raw) const {
    Values x;
    FOR_VALUES(i) x[i] = raw.get<Float32>(i);
    return x;
  }
};

template <class Formula>
DEVICE Derived<Formula> derived(Formula formula) {
  return {formula};
}

// Writes a report for each tile. `values_of` takes a block, and returns what to load of it.
template <class Source>
DEVICE void statistics_tile(const Job& job, Source values_of) {
  __shared__ Staged staged;
  const Unit<kTile> tile(job, blockIdx.x);
  const auto block_at = [&](int start) {
    const int first = warp() * kPart + start, left = tile.count - first;
    return values_of(Block(tile, first, left < kBlock ? left : kBlock));
  };
  // The warps take turns at the sums from tile to tile, which spreads them over the schedulers.
  const int role = (warp() + blockIdx.x) % kWarps;
  unsigned counter = sketch_key(job.seed, tile.tensor) + tile.start / 32 + lane();
  const int end = tile.count < kPart ? tile.count : kPart;
  float sum = 0.0f;
  // Each round starts to load a block, and sums the one before.
  for (int start = 0; start < end + kBlock; start += kBlock) {
    const auto next = block_at(start);
    Raw raw = {};
    if (start < end) raw = next.load();
    if (start && role == 0) {
      for (int hash = 0; hash < kHashesPerBlock; ++hash, counter += kStatisticsColumns) {
        const unsigned signs = mix(counter);
#pragma unroll
        for (int n = 0; n < 32; ++n) sum += flipped(staged.get(hash, n), signs, 31 - n);
      }
    } else if (start && role == 1) {
      for (int hash = 0; hash < kHashesPerBlock; ++hash) {
#pragma unroll
        for (int n = 0; n < 32; ++n) sum += staged.get(hash, n) * staged.get(hash, n);
      }
    }
    __syncthreads();  // the last blocks have been read
    staged.put(next.widen(raw));
    __syncthreads();  // the next have been written
  }
  float* const report = reinterpret_cast<float*>(tile.output());
  if (role == 0) {
    sum = fold_lanes(sum, kSketch);
    if (lane() < kSketch) *global(report + lane()) = sum;
  } else if (role == 1) {
    sum = fold_lanes(sum);
    if (lane() == 0) *global(report + kSketch) = sum;
  }
}

// Adds the tiles' reports in float64, into a row per tensor. A warp takes one sum of one slice.
DEVICE void add_reports(const Job& job) {
  const long long slice = warp_number() / kReport, column = warp_number() % kReport;
  if (slice >= job.slice_count) return;
  const float* const reports = reinterpret_cast<const float*>(job.input) + column;
  const long long end = *global(job.first_unit + slice + 1);
  double sum = 0.0;
#pragma unroll 4
  for (long long tile = *global(job.first_unit + slice) + lane(); tile < end; tile += kWarp) {
    sum += *global(reports + tile * kReport);
  }
  sum = fold_lanes(sum);
  const long long total = global(job.slices + slice)->tensor * kReport + column;
  if (lane() == 0) *global(reinterpret_cast<float*>(job.output) + total) = static_cast<float>(sum);
}

}  // namespace compressed_optim
