// The CUDA kernels. compressed_optim/kernels/interface.py describes them, and numbers their
// lists by the order of its arguments. Each is named for its Operation in jobs.py.
//
// Every kernel starts all its loads before it uses any, which is what keeps memory busy.
#include "compress.h"
#include "statistics.h"

// `resident` thread blocks must fit on a multiprocessor, which limits the registers.
#define KERNEL(name, resident) \
  extern "C" __global__ void __launch_bounds__(kThreads, resident) name(const Job job)

// A kernel whose body is a warp's work on the block `b`.
#define BLOCK_KERNEL(name, resident)                                        \
  DEVICE void name##_block(const Block& b);                                 \
  KERNEL(name, resident) {                                                  \
    if (warp_number() < job.units) name##_block(Block(job, warp_number())); \
  }                                                                         \
  DEVICE void name##_block(const Block& b)

namespace compressed_optim {

KERNEL(statistics, 5) {
  statistics_tile(job, [](const Block& b) { return b.gradients(0); });
}

KERNEL(adamw_statistics, 2) {
  statistics_tile(job, [](const Block& b) {
    return derived([b] {
      const auto grad = b.gradients(1);
      const Coefficients c = b.coefficients();
      const Raw raw = grad.load();
      const auto p = b.elements<Float32>(0).load();
      const auto m = b.elements<Float32>(2).load(), v = b.elements<Float32>(3).load();
      Values x = grad.widen(raw);
      FOR_VALUES(i) x[i] = adamw_direction(p[i], x[i], m[i], v[i], c);
      return x;
    });
  });
}

KERNEL(update_statistics, 3) {
  statistics_tile(job, [](const Block& b) {
    return derived([b] {
      const auto grad = b.gradients(0);
      const Coefficients c = b.coefficients();
      const Raw raw = grad.load();
      const auto v = b.elements<Float32>(1).load();
      const auto shared = b.elements<BFloat16>(2).load();
      Values x = grad.widen(raw);
      FOR_VALUES(i) x[i] = normalised_gradient(x[i], v[i], shared[i], c);
      return x;
    });
  });
}

KERNEL(statistics_totals, 6) { add_reports(job); }

BLOCK_KERNEL(adamw, 2) {
  const auto param = b.elements<Float32>(0);
  const auto grad = b.gradients(1);
  const auto momentum = b.elements<Float32>(2), variance = b.elements<Float32>(3);
  const auto maximum = b.elements<Float32>(4);
  const Coefficients c = b.coefficients();
  const Raw raw = grad.load();
  const auto last_m = momentum.load(), last_v = variance.load();
  const Mirror mirror = b.mirror();
  Values p = param.load().values();
  mirror.follow(p);
  Values g = grad.widen(raw), m, v;
  FOR_VALUES(i) {
    g[i] += p[i] * c.l2;
    m[i] = next_momentum(last_m[i] * c.beta1, g[i], c);
    v[i] = next_variance(last_v[i], g[i], c);
  }
  momentum.store(m);
  variance.store(v);
  if (maximum.address) {
    const auto largest = maximum.load();
    FOR_VALUES(i) v[i] = larger(largest[i], v[i]);
    maximum.store(v);
  }
  FOR_VALUES(i) p[i] = next_parameter(p[i], m[i] / adam_denominator(v[i], c) * c.lr, c);
  param.store(p);
  mirror.reflect(p);
}

template <class Residual>
DEVICE void pack(const Block& b) {
  const auto values = b.gradients(0);
  const auto residual = b.elements<Residual>(1);
  const Raw raw = values.load();
  const auto lost = residual.load();
  Values x = values.widen(raw);
  FOR_VALUES(i) x[i] += lost[i];
  compress(b, x, residual);
}

BLOCK_KERNEL(pack_float, 4) { pack<Float32>(b); }
BLOCK_KERNEL(pack_half, 4) { pack<Half>(b); }

BLOCK_KERNEL(pack_update, 3) {
  const auto grad = b.gradients(0);
  const auto variance = b.elements<Float32>(1);
  const auto denominator = b.elements<BFloat16>(2);
  const Byte* const bits = b.packed(3);
  const auto update = b.elements<Half>(4);
  const auto residual = b.elements<Half>(5);
  const Coefficients c = b.coefficients();
  const Raw raw = grad.load();
  const auto last_v = variance.load();
  const auto shared = denominator.load();
  const auto lost = residual.load();
  const Packed last_bits = Packed::load<InTensor>(bits, b.count);

  Values x = grad.widen(raw), v;
  FOR_VALUES(i) v[i] = next_variance(last_v[i], x[i], c);
  variance.store(v);
  FOR_VALUES(i) x[i] /= guarded_denominator(shared[i], v[i], c);
  Values decayed = last_bits.decode(c.beta1);
  if (update.address) {  // for one step only, so it is not worth registers to load them early
    const auto last = update.load();
    FOR_VALUES(i) decayed[i] = last[i] * c.beta1;
  }
  FOR_VALUES(i) x[i] = next_momentum(decayed[i], x[i], c) + lost[i];
  compress(b, x, residual);
}

BLOCK_KERNEL(local_step, 2) {
  const auto param = b.elements<Float32>(0);
  const auto grad = b.gradients(1);
  const auto variance = b.elements<Float32>(2);
  const auto update = b.elements<Half>(4);
  const Coefficients c = b.coefficients();
  const Raw raw = grad.load();
  const auto shared = b.elements<BFloat16>(3).load();
  const auto last_v = variance.load();
  const auto last_u = update.load();
  const Mirror mirror = b.mirror();
  Values p = param.load().values();
  mirror.follow(p);
  Values x = grad.widen(raw), v;
  FOR_VALUES(i) v[i] = next_variance(last_v[i], x[i], c);
  variance.store(v);
  FOR_VALUES(i) x[i] /= guarded_denominator(shared[i], v[i], c);
  FOR_VALUES(i) x[i] = next_momentum(last_u[i] * c.beta1, x[i], c);
  FOR_VALUES(i) p[i] = next_parameter(p[i], x[i] * c.lr, c);
  FOR_VALUES(i) x[i] = fminf(fmaxf(x[i], -kHalfLimit), kHalfLimit);
  update.store(x);
  param.store(p);
  mirror.reflect(p);
}

BLOCK_KERNEL(pack_pseudo_gradient, 3) {
  const auto residual = b.elements<Half>(2);
  const Coefficients c = b.coefficients();
  const auto p = b.elements<Float32>(0).load(), anchor = b.elements<Float32>(1).load();
  const auto lost = residual.load();
  Values x;
  FOR_VALUES(i) x[i] = pseudo_gradient(p[i], anchor[i], c) + lost[i];
  compress(b, x, residual);
}

BLOCK_KERNEL(average, 4) {
  const auto residual = b.elements<Half>(0);
  const auto lost = residual.load();
  Values x = Packed::load<InMessage>(b.input(b.job.rank), b.count).decode();
  FOR_VALUES(i) x[i] += lost[i];
  compress(b, x, residual);
}

BLOCK_KERNEL(unpack, 6) {
  const auto values = b.elements<Float32>(0);
  values.store(Packed::load<InMessage>(b.input(), b.count).decode());
}

BLOCK_KERNEL(apply_update, 5) {
  const auto param = b.elements<Float32>(0);
  Byte* const bits = b.packed(1);
  const Coefficients c = b.coefficients();
  const Packed message = Packed::load<InMessage>(b.input(), b.count);
  const Byte* const mask = b.job.lists[2] ? b.packed(2) : nullptr;
  const unsigned mask_word = mask ? Packed::load<InTensor>(mask, b.count).word : 0u;
  const Mirror mirror = b.mirror();
  Values p = param.load().values();
  mirror.follow(p);
  Values step = message.decode(c.lr);
  if (mask) {
    const unsigned masked = transposed(mask_word);
    FOR_VALUES(i) step[i] = masked >> i & 1u ? 0.0f : step[i];
  }
  FOR_VALUES(i) p[i] = next_parameter(p[i], step[i], c);
  param.store(p);
  mirror.reflect(p);
  if (bits) message.store<InTensor>(bits, b.count);
}

BLOCK_KERNEL(find_nonzero, 4) {
  const unsigned mask = Packed::load<InTensor>(b.packed(2), b.count).word;
  Packed found = {0u, 0u};
  if (__ballot_sync(kAllLanes, mask != 0u)) {
    const auto grad = b.gradients(0);
    const Raw raw = grad.load();
    const auto variance = b.elements<Float32>(1).load();
    const Values g = grad.widen(raw);
    unsigned nonzero = 0;
    FOR_VALUES(i) nonzero |= static_cast<unsigned>(g[i] != 0.0f || variance[i] != 0.0f) << i;
    found.word = transposed(nonzero) & mask;
    found.scale = kAnyMasked | (__ballot_sync(kAllLanes, found.word != 0u) ? kAnyFound : 0u);
  }
  found.store<InMessage>(b.output(), b.count);
}

BLOCK_KERNEL(pack_variance, 4) {
  const auto grad = b.gradients(0);
  const auto variance = b.elements<Float32>(1);
  const Coefficients c = b.coefficients();
  const Raw raw = grad.load();
  const auto last = variance.load();
  Values x = grad.widen(raw);
  FOR_VALUES(i) x[i] = next_variance(last[i], x[i], c);
  b.sent<BFloat16>().store(x);
}

BLOCK_KERNEL(average_variance, 4) {
  const Coefficients c = b.coefficients();
  const float weight = b.weight();
  Values mean = {};
#pragma unroll 1
  for (long long replica = 0; replica < b.job.replicas; ++replica) {
    const auto variance = b.received<BFloat16>(replica).load();
    FOR_VALUES(i) mean[i] += variance[i] * weight;
  }
  FOR_VALUES(i) mean[i] = adam_denominator(mean[i], c);
  b.sent<BFloat16>().store(mean);
}

BLOCK_KERNEL(collect, 6) {
  const auto values = b.gradients(0);
  Values x = values.widen(values.load());
  if (b.job.coefficients && values.address) {
    const float gain = b.coefficients().momentum_gain;
    FOR_VALUES(i) x[i] *= gain;
  }
  b.sent<Float32>().store(x);
}

BLOCK_KERNEL(follow, 5) {
  const Mirror mirror = b.mirror();
  if (!mirror.address) return;
  const auto master = b.elements<Float32>(0);
  Values p = master.load().values();
  mirror.follow(p);
  master.store(p);
}

BLOCK_KERNEL(reflect, 5) {
  const Mirror mirror = b.mirror();
  if (mirror.address) mirror.reflect(b.elements<Float32>(0).load().values());
}

template <class T>
DEVICE void store(const Block& b) {
  b.elements<T>(0).store_raw(b.received<T>().load().raw);
}

BLOCK_KERNEL(store_bfloat16, 6) { store<BFloat16>(b); }
BLOCK_KERNEL(store_float, 6) { store<Float32>(b); }

BLOCK_KERNEL(store_bits, 6) {
  Packed::load<InMessage>(b.input(), b.count).store<InTensor>(b.packed(0), b.count);
}

}  // namespace compressed_optim
