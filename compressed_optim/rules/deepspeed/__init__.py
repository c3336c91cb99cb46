"""``rule="deepspeed"``: the published rules, as DeepSpeed 0.19.6 has them. They are always flat.

An exact step updates the moments ``m`` and ``v`` from the mean gradient, with no bias correction.
``C`` is the one-bit mean of a whole vector, padded with zeros to a multiple of ``W·lcm(W, 8)`` for
``W`` ranks, times any ``exp_avg_mask``. ``g`` is a rank's own gradient. The first step is exact.

``OneBitAdam``
    After ``freeze_step - 1`` exact steps, ``v`` is frozen and ``m = C(β1·m + (1 - β1)·g)``.
``ZeroOneAdam``
    Until ``var_freeze_step``, steps are exact at an interval that doubles every
    ``var_update_scaler`` exact steps, and the others use ``C(g)``. Later steps are local. At an
    interval that doubles every ``local_step_scaler`` steps, up to ``local_step_clipper``, ranks
    replace their travel ``u`` by ``C(u·D) / D``, with ``D = sqrt(v) + eps``, and rebuild ``m``.
``OneBitLamb``
    In ``freeze_step - 1`` exact steps, it averages the trust ratios at the rate ``coeff_beta``.
    Then that average and ``v`` are frozen, and all momenta go through ``C`` at one scale. A factor
    within ``factor_min``, ``factor_max`` and ``factor_threshold`` follows how stale ``v`` is.

These differ from DeepSpeed:

- One rank alone goes through the same phases, with ``C`` as the identity.
- A weight with no variance at the freeze is held still, with a warning, since its step would be
  divided by ``eps`` alone. So is a tensor whose first gradient comes later, unless ``non_freeze``.
- A missing gradient counts as zero if another rank has one, so that collectives match.
- A gradient that is not finite skips the step, since it would stay in the residuals.
- ``max_grad_norm`` clips, and ``non_freeze`` works in all three. DeepSpeed ignores the first, and
  reads the second only in ``OneBitAdam``.
- After local steps, ranks go on from a copy of the last common weights. Subtracting its own travel
  would leave each its own rounding. If the learning rates sum to 0, nothing is exchanged.
- LAMB's padding is zeros. DeepSpeed sends the last output there again, so its noise differs.
- LAMB scales a momentum that has faded by the variance's root, since its own scale would be
  infinite. It takes rank 0's norms, since sums round differently on other processors. It warns of
  a frozen trust ratio of 0, with which a tensor no longer moves.

State that was saved under another rule, or by another of the three, is refused. ``ZeroOneAdam``
keeps its intervals in the header's ``counters``.
"""
