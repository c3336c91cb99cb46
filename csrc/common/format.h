// Sizes and tables that every back end shares with compressed_optim/kernels/{wire,tables}.py.
#pragma once

namespace compressed_optim {

// Elements that share one scale. On the wire: a float32, then one sign bit per element.
constexpr int kBlock = 1024;
constexpr int kScaleBytes = 4;
constexpr int kBlockBytes = kScaleBytes + kBlock / 8;

// A sum adds rows of kColumns elements in sequence, then folds the columns in halves.
constexpr int kColumns = 128;

// The survey reports on tiles. One hash gives a column its signs for kSignRows rows.
constexpr int kTile = 16384;
constexpr int kSignRows = 32;
constexpr int kSketch = 16;

constexpr float kHalfMax = 65504.0f;

// The scalars of one step for one tensor.
struct Coefficients {
  float grad_scale;
  float beta1;
  float momentum_gain;
  float beta2;
  float variance_gain;
  float variance_scale;
  float share;
  float eps;
  float decay;
  float lr;
};

// Elements [start, start + count) of one tensor, and their byte offset in a message.
struct Slice {
  long long tensor;
  long long start;
  long long count;
  long long offset;
};

}  // namespace compressed_optim
