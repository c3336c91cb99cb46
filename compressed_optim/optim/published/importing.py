"""DeepSpeed's own state, under the names that the published rules keep it by."""

from torch import Tensor

from compressed_optim.optim.parameters import State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.run import Run


def convert(
    source: str, states: dict[Tensor, State], progress: Progress, run: Run
) -> dict[Tensor, State]:
    """It also fills in ``progress``. Residuals are dropped, as DeepSpeed's own loading does."""
    if source == "torch":
        raise ValueError(
            "DeepSpeed's rules have no bias correction, so they cannot go on from torch's Adam. "
            "Load its state into an optimizer with rule='live'."
        )
    if not states:
        return {}
    own = "ZeroOneAdam" if "var_freeze_step" in run.options else "OneBitAdam"
    if source != (own := "OneBitLamb" if "max_coeff" in run.options else own):
        raise ValueError(
            f"the state is that of DeepSpeed's {source}, and under rule='deepspeed' {own} cannot "
            f"go on from it. Load it into {source}, or use rule='live'."
        )
    progress.compressing = frozen(states)
    if source == "ZeroOneAdam":
        progress.counters = _counters(max(states.values(), key=lambda state: state["step"]))
    return {tensor: _state(state) for tensor, state in states.items()}


def frozen(states: dict[Tensor, State]) -> bool:
    """Whether DeepSpeed has taken steps that left the variance as it was."""
    if any("var_interval" in state for state in states.values()):
        return any(s["var_interval"] > 1 or _in_second_stage(s) for s in states.values())
    # OneBitAdam's set-up leaves residuals behind on all but the last tensor of each group.
    return all(state.keys() & {"worker_error", "scaling_coeff"} for state in states.values())


def _in_second_stage(state: State) -> bool:
    return bool(state["local_step_interval"] > 1 or state["local_step_counter"])


def _counters(state: State) -> dict[str, float]:
    local = _in_second_stage(state)
    return {
        "variance_interval": state["var_interval"],
        "variance_count": state["var_counter"],
        "local_interval": state["local_step_interval"] * local,
        "local_count": state["local_step_counter"],
        "last_was_exact": int(not local and (state["step"] + 1) % state["var_interval"] == 0),
    }


def _state(theirs: State) -> State:
    state = {key: theirs[key] for key in ("exp_avg", "exp_avg_sq")}
    if "lamb_coeff_freeze" in theirs:
        average, factor = float(theirs["lamb_coeff_freeze"]), float(theirs["last_factor"])
        state |= {"trust_average": average, "trust_ratio": average * factor}
        if "scaling_coeff" in theirs:
            state |= {"momentum_scale": float(theirs["scaling_coeff"]), "factor": factor}
            state["exp_avg_sq_fresh"] = theirs["exp_avg_sq_fresh"]
    return state
