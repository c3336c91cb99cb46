// Cuts a job into spans and shares them among threads. No result depends on the thread count.
#pragma once

#include "kernels.h"

namespace compressed_optim {
namespace {

// Waking a thread costs more than it saves on fewer elements than this.
constexpr int64_t kElementsPerThread = 32768;

// Runs `kernel` on every span of kUnit elements, each of which takes kUnitBytes of a message.
template <int kUnit, int kUnitBytes>
void for_spans(const Job& job, void (*kernel)(const Span&)) {
  const auto units_in = [](int64_t count) { return (count + kUnit - 1) / kUnit; };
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
      const int64_t stop = units_in(end < slice.count ? end : slice.count);
      for (int64_t unit = begin > 0 ? units_in(begin) : 0; unit < stop; ++unit) {
        const int64_t left = slice.count - unit * kUnit;
        kernel(Span{job, slice.tensor, slice.start + unit * kUnit,
                    static_cast<int>(left < kUnit ? left : kUnit),
                    slice.offset + unit * kUnitBytes});
      }
      begin -= slice.count, end -= slice.count;
    }
  }
}

void run(const Job& job) {
  const auto tiles = for_spans<kTile, (kSketch + 1) * sizeof(float)>;
  const auto bit_blocks = for_spans<kBlock, kBlockBytes>;
  const auto bfloat16_blocks = for_spans<kBlock, kBlock * sizeof(BFloat16)>;
  switch (job.operation) {
    case kSurvey: return tiles(job, survey);
    case kAdamW: return bit_blocks(job, adamw);
    case kPackFloat: return bit_blocks(job, pack<float>);
    case kPackHalf: return bit_blocks(job, pack<Half>);
    case kPackUpdate: return bit_blocks(job, pack_update);
    case kRepackFloat: return bit_blocks(job, repack<float>);
    case kRepackHalf: return bit_blocks(job, repack<Half>);
    case kUnpack: return bit_blocks(job, unpack);
    case kApplyUpdate: return bit_blocks(job, apply_update);
    case kPackVariance: return bfloat16_blocks(job, pack_variance);
    case kAverageVariance: return bfloat16_blocks(job, average_variance);
    case kStoreDenominator: return bfloat16_blocks(job, store_denominator);
  }
}

}  // namespace
}  // namespace compressed_optim
