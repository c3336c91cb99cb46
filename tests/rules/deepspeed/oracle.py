"""The published rules for all ranks at once, in float64, with nothing packed or sent.

Each takes the initial tensors, and ``grads[step][tensor]`` with a row per rank. It yields rank 0's
tensors after each step.
"""

import math

import numpy as np

B1, B2, EPS, LR, DECAY = 0.9, 0.999, 1e-8, 0.01, 0.1


def rms(z):
    return np.sqrt(np.mean(z**2, axis=-1, keepdims=True))


class Compressor:
    def __init__(self):
        self.errors = {}
        self.margin = math.inf  # how near rounding came to flipping a sign

    def quantize(self, key, z):
        z = z + self.errors.get(key, 0)
        self.margin = min(self.margin, np.abs(z / rms(z))[z != 0].min())
        q = np.where(z < 0, -1, 1) * rms(z)
        self.errors[key] = z - q
        return q

    def mean(self, key, rows):
        ranks, size = rows.shape
        if ranks == 1:
            return rows[0]
        padded = np.pad(rows, [(0, 0), (0, -size % (ranks * math.lcm(ranks, 8)))])
        chunks = self.quantize((key, "worker"), padded).mean(axis=0).reshape(ranks, -1)
        return self.quantize((key, "server"), chunks).ravel()[:size]


def _moments(m, v, g):
    return B1 * m + (1 - B1) * g.mean(axis=0), B2 * v + (1 - B2) * g.mean(axis=0) ** 2


def _direction(x, m, v):
    return m / (np.sqrt(v) + EPS) + DECAY * x


def one_bit_adam(c, x, grads, freeze_step):
    m, v = [0] * len(x), [0] * len(x)
    for t, step in enumerate(grads, start=2):
        for j, g in enumerate(step):
            if t <= freeze_step:
                m[j], v[j] = _moments(m[j], v[j], g)
            else:
                m[j] = c.mean(j, B1 * m[j] + (1 - B1) * g)
            x[j] = x[j] - LR * _direction(x[j], m[j], v[j])
        yield np.concatenate(x)


def zero_one_adam(
    c, x, grads, var_freeze_step, var_update_scaler, local_step_scaler, local_step_clipper
):
    m, v, u = ([0] * len(x) for _ in range(3))
    updates = rates = 0
    for t, step in enumerate(grads, start=2):
        age = t - var_freeze_step - 2  # of the second stage
        exact = age < 0 and t % 2 ** (updates // var_update_scaler) == 0
        sync = age >= 0 and t % min(2 ** (age // local_step_scaler), local_step_clipper) == 0
        updates, rates = updates + exact, rates + LR * (age >= 0)
        if age == 0:
            c.errors.clear()
        for j, g in enumerate(step):
            if exact:
                m[j], v[j] = _moments(m[j], v[j], g)
            else:
                m[j] = B1 * m[j] + (1 - B1) * (c.mean(j, g) if age < 0 else g)
            delta = -LR * _direction(x[j], m[j], v[j])
            x[j], u[j] = x[j] + delta, u[j] + (delta if age >= 0 else 0)
            if sync:
                d = np.sqrt(v[j]) + EPS
                y = c.mean(j, u[j] * d)
                x[j], m[j], u[j] = x[j] - u[j] + y / d, -y / rates, 0
        rates *= not sync
        yield np.concatenate([np.atleast_2d(tensor)[0] for tensor in x])


def one_bit_lamb(c, x, grads, freeze_step):
    m, v, trusts, factors = ([start] * len(x) for start in (0, 0, 0, 1))
    norm = np.linalg.norm
    for step in grads[: freeze_step - 1]:
        for j, g in enumerate(step):
            m[j], v[j] = _moments(m[j], v[j], g)
            direction = _direction(x[j], m[j], v[j])
            trust = np.clip(norm(x[j]) / norm(direction), 0.01, 10)
            trusts[j] = 0.9 * trusts[j] + 0.1 * trust
            x[j] = x[j] - LR * trust * direction
        yield np.concatenate(x)
    fresh, scales = list(v), [np.mean([rms(other) for other in m]) / rms(own) for own in m]
    for step in grads[freeze_step - 1 :]:
        fused = np.hstack([scales[j] * (B1 * m[j] + (1 - B1) * g) for j, g in enumerate(step)])
        parts = np.split(c.mean(0, fused), np.cumsum([len(tensor) for tensor in x])[:-1])
        for j, part in enumerate(parts):
            old, m[j] = m[j], part / scales[j]
            fresh[j] = B2 * fresh[j] + (1 - B2) * ((m[j] - B1 * old) / (1 - B1)) ** 2
            d, direction = np.sqrt(v[j]) + EPS, _direction(x[j], m[j], v[j])
            share = min(1, norm(m[j] / d) / norm(direction))
            factor = np.clip((d / (np.sqrt(fresh[j]) + EPS)).max() * share + 1 - share, 0.5, 4)
            factors[j] = np.clip(factor, factors[j] * 0.9, factors[j] * 1.1)
            x[j] = x[j] - LR * trusts[j] * factors[j] * direction
        yield np.concatenate(x)


RULES = {"OneBitAdam": one_bit_adam, "ZeroOneAdam": zero_one_adam, "OneBitLamb": one_bit_lamb}
