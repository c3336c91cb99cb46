// The kernels for AVX2 with F16C.
#include <immintrin.h>

#define LANES 8
#include "vector.h"

namespace compressed_optim {

ELEMENTWISE F root(F x) { return _mm256_sqrt_ps(x); }
ELEMENTWISE F larger(F a, F b) { return _mm256_max_ps(a, b); }
ELEMENTWISE F smaller(F a, F b) { return _mm256_min_ps(a, b); }
ELEMENTWISE U widen(H x) { return (U)_mm256_cvtepu16_epi32((__m128i)x); }
ELEMENTWISE H narrow(U x) {
  return (H)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                             _mm256_extracti128_si256((__m256i)x, 1));
}
ELEMENTWISE F from_half(H x) { return _mm256_cvtph_ps((__m128i)x); }
ELEMENTWISE H to_half(F x) { return (H)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
ELEMENTWISE unsigned signs(F x) { return _mm256_movemask_ps(x); }
ELEMENTWISE F with_signs(float x, uint32_t word, int first) {
  const U picks = (U{} + word) >> (lane_numbers() + first);
  return _mm256_permutevar_ps(F{x, -x, x, -x, x, -x, x, -x}, (__m256i)picks);
}

}  // namespace compressed_optim

#include "run.h"

void compressed_optim::run_avx2(const Job& job) { run(job); }
