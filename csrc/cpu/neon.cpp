// The kernels for 64-bit Arm.
#include <arm_neon.h>

#define LANES 4
#include "vector.h"

namespace compressed_optim {

ELEMENTWISE F root(F x) { return (F)vsqrtq_f32((float32x4_t)x); }
ELEMENTWISE F larger(F a, F b) { return (F)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
ELEMENTWISE F smaller(F a, F b) { return (F)vminq_f32((float32x4_t)a, (float32x4_t)b); }
ELEMENTWISE U widen(H x) { return (U)vmovl_u16((uint16x4_t)x); }
ELEMENTWISE H narrow(U x) { return (H)vmovn_u32((uint32x4_t)x); }
ELEMENTWISE F from_half(H x) { return (F)vcvt_f32_f16((float16x4_t)x); }
ELEMENTWISE H to_half(F x) { return (H)vcvt_f16_f32((float32x4_t)x); }
ELEMENTWISE unsigned signs(F x) { return vaddvq_u32((uint32x4_t)(((U)x >> 31) << lane_numbers())); }
ELEMENTWISE F with_signs(float x, uint32_t word, int first) {
  const U lanes = U{1, 2, 4, 8} << first;
  const uint32x4_t negative = vtstq_u32(vdupq_n_u32(word), (uint32x4_t)lanes);
  return (F)vbslq_f32(negative, vdupq_n_f32(-x), vdupq_n_f32(x));
}

}  // namespace compressed_optim

#include "run.h"

void compressed_optim::run_neon(const Job& job) { run(job); }
