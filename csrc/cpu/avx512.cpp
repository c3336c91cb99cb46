// The kernels for AVX-512. They need its foundation subset only.
#ifndef __clang__  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define LANES 16
#include "vector.h"

namespace compressed_optim {

ELEMENTWISE F root(F x) { return _mm512_sqrt_ps(x); }
ELEMENTWISE F larger(F a, F b) { return _mm512_max_ps(a, b); }
ELEMENTWISE F smaller(F a, F b) { return _mm512_min_ps(a, b); }
ELEMENTWISE U widen(H x) { return (U)_mm512_cvtepu16_epi32((__m256i)x); }
ELEMENTWISE H narrow(U x) { return (H)_mm512_cvtepi32_epi16((__m512i)x); }
ELEMENTWISE F from_half(H x) { return _mm512_cvtph_ps((__m256i)x); }
ELEMENTWISE H to_half(F x) { return (H)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
ELEMENTWISE unsigned signs(F x) {
  return _mm512_cmplt_epi32_mask((__m512i)x, _mm512_setzero_si512());
}
ELEMENTWISE F with_signs(float x, uint32_t word, int first) {
  return _mm512_mask_blend_ps(static_cast<__mmask16>(word >> first), splat(x), splat(-x));
}

}  // namespace compressed_optim

#include "run.h"

void compressed_optim::run_avx512(const Job& job) { run(job); }
