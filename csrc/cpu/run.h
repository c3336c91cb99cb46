// Cuts a job into spans and shares them among threads. No result depends on the thread count.
#pragma once

#include "kernels.h"
#include "narrow.h"

namespace compressed_optim {
namespace {

// Waking a thread costs more than it saves on fewer elements than this.
constexpr int64_t kElementsPerThread = 32768;

// Runs `kernel` on every span. A whole tile takes `tile_bytes` of a message. A span may be cut
// further, into pieces of the given size.
void for_spans(const Job& job, void (*kernel)(const Span&), int64_t tile_bytes,
               int piece = kPiece) {
  const auto tiles_in = [](int64_t count) { return (count + kTile - 1) / kTile; };
  int64_t elements = 0;
  for (int64_t i = 0; i < job.slice_count; ++i) elements += job.slices[i].count;
  const int64_t worthwhile = elements / kElementsPerThread + 1;
  const int64_t parts = job.threads < worthwhile ? job.threads : worthwhile;

  // A part takes the spans that begin in its share of the elements. The team keeps torch's size,
  // because OpenMP ends and restarts threads when that changes.
#pragma omp parallel for schedule(static, 1) num_threads(job.threads) if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    int64_t begin = elements * part / parts, end = elements * (part + 1) / parts;
    for (int64_t i = 0; i < job.slice_count && end > 0; ++i) {
      const Slice& slice = job.slices[i];
      const int64_t stop = tiles_in(end < slice.count ? end : slice.count);
      for (int64_t tile = begin > 0 ? tiles_in(begin) : 0; tile < stop; ++tile) {
        const int64_t left = slice.count - tile * kTile;
        const Span span = {job, slice.tensor, slice.start + tile * kTile,
                           static_cast<int>(left < kTile ? left : kTile),
                           slice.offset + tile * tile_bytes, nullptr};
        if (is_narrow(job.gradients, slice.tensor) || is_narrow(job.mirror, slice.tensor)) {
          convert_around(span, kernel, piece, tile_bytes * piece / kTile);
        } else {
          kernel(span);
        }
      }
      begin -= slice.count, end -= slice.count;
    }
  }
}

void run(const Job& job) {
  constexpr int64_t kReport = (kSketch + 1) * sizeof(float);
  constexpr int64_t kBits = kTile / kBlock * kBlockBytes, kHalves = kTile * sizeof(BFloat16);
  switch (job.operation) {
    case kStatistics: return for_spans(job, statistics, kReport, kTile);
    case kAdamW: return for_spans(job, adamw, 0);
    case kPackFloat: return for_spans(job, pack<float>, kBits);
    case kPackHalf: return for_spans(job, pack<Half>, kBits);
    case kPackUpdate: return for_spans(job, pack_update, kBits);
    case kUnpack: return for_spans(job, unpack, kBits);
    case kApplyUpdate: return for_spans(job, apply_update, kBits);
    case kFindNonzero: return for_spans(job, find_nonzero, kBits);
    case kPackVariance: return for_spans(job, pack_variance, kHalves);
    case kAverageVariance: return for_spans(job, average_variance, kHalves);
    case kStoreBFloat16: return for_spans(job, store<BFloat16>, kHalves);
    case kStoreFloat: return for_spans(job, store<float>, kTile * sizeof(float));
    case kStoreBits: return for_spans(job, store_bits, kBits);
    case kAdamWStatistics: return for_spans(job, adamw_statistics, kReport, kTile);
    case kUpdateStatistics: return for_spans(job, update_statistics, kReport, kTile);
    case kLocalStep: return for_spans(job, local_step, 0);
    case kPackPseudoGradient: return for_spans(job, pack_pseudo_gradient, kBits);
    case kAverage: return for_spans(job, average, kBits);
    case kCollect: return for_spans(job, collect, kTile * sizeof(float));
    case kFollow:
    case kReflect: return for_spans(job, [](const Span&) {}, 0);  // see convert_around
  }
}

}  // namespace
}  // namespace compressed_optim
