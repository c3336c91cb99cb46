// The kernels for AVX-512. They need its foundation subset only.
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
ELEMENTWISE F with_signs(F x, unsigned bits) {
  return (F)_mm512_mask_xor_epi32((__m512i)x, static_cast<__mmask16>(bits), (__m512i)x,
                                  (__m512i)(U{} + kSignBit));
}

}  // namespace compressed_optim

#include "run.h"

void compressed_optim::run_avx512(const Job& job) { run(job); }
