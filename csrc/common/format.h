// Sizes and tables that every back end shares with compressed_optim/kernels/{wire,tables}.py.
#pragma once

namespace compressed_optim {

// Elements that share one scale. On the wire: a float32, then one sign bit per element.
constexpr int kBlock = 1024;
constexpr int kScaleBytes = 4;
constexpr int kBlockBytes = kScaleBytes + kBlock / 8;

// What find_nonzero writes in place of a scale.
constexpr unsigned kAnyMasked = 1u, kAnyFound = 1u << 8;

// A sum adds rows in sequence, then folds their columns in halves. A block's rows are this wide.
constexpr int kColumns = 128;

// Statistics are taken by tile. They take a row from each part of a tile in turn, because a core
// reads several streams faster than one. A hash gives a column its signs for 32 rows so taken.
constexpr int kTile = 65536;
constexpr int kTileParts = 4;
constexpr int kStatisticsColumns = 32;
constexpr int kSketch = 16;

// Residuals saturate. A block's squares must stay finite, or it could never be sent.
constexpr float kHalfLimit = 65504.0f;
constexpr float kFloatLimit = 0x1p56f;

// So does a finite master in its mirror, where every NaN looks the same.
constexpr float kBFloat16Limit = 0x1.fep127f;
constexpr unsigned kBFloat16NaN = 0x7fc0u, kHalfNaN = 0x7e00u;

constexpr int kMaxLists = 6;  // in one call

// In the order of GRAD_DTYPES in tables.py.
enum Type : long long { kFloat32, kBFloat16, kHalf };

// The scalars of one step for one tensor.
struct Coefficients {
  float beta1;
  float momentum_gain;
  float beta2;
  float variance_gain;
  float variance_scale;
  float floor_scale;
  float eps;
  float decay;
  float lr;
  float inner_eps;
  float l2;
};

// Elements [start, start + count) of one tensor, and their byte offset in a message.
struct Slice {
  long long tensor;
  long long start;
  long long count;
  long long offset;
};

}  // namespace compressed_optim
