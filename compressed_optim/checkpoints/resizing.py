"""Going on with other ranks than those that saved."""

from collections.abc import Iterable

from torch import nn

from compressed_optim.checkpoints import models
from compressed_optim.checkpoints.contents import Contents
from compressed_optim.optim.pooling import Mean, Pool
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import Header

Places = list[list[int]]  # by rank: its place among those that share out the state, and how many


def same_ranks(saved: Places, now: Places, run: Run) -> bool:
    """Whether each rank can go on from its own file."""
    one_level = saved == [[0, 1]] * len(now)
    return saved == now or (one_level and run.options.get("hierarchical") == "auto")


def pool(everyone: Iterable[Contents], own: Contents, model: nn.Module, run: Run) -> Contents:
    """The model's and the optimizer's state, with the same weights and moments on all ranks."""
    states, weights = Pool(run), Mean()
    trained = {n: p for n, p in models.weights_of(model).items() if p in run.parameters.numbers}
    for saved in everyone:
        states.add(saved["optimizer"])
        if states.header["local_steps"]:
            for name in trained:
                if (weight := saved["model"][name]).is_floating_point() or weight.is_complex():
                    weights.add(name, weight)
    # A master counts only where it rounds to its parameter. Under FSDP it may be of a part of it.
    means = dict(weights.values)
    for name, mean in means.items():
        if (master := states.masters.values.get(trained[name], mean)).shape == mean.shape:
            means[name] = master
    return {
        "model": own["model"] | means,
        "optimizer": states.result([notice(states.header, run)]),
    }


def notice(header: Header, run: Run) -> str:
    before = _ranks(header["world_size"], header["ranks_per_host"])
    now = _ranks(run.transport.world_size, run.new_share(sliced=True).ranks_per_host)
    resized = header["world_size"] != run.transport.world_size
    live = header["compressing"] and header["rule"] == "live"
    sentences = {
        f"The checkpoint is from {before}, and the run goes on with {now}.": before != now,
        "The checkpoint's ranks were placed otherwise on their hosts.": before == now,
        "The slices of the optimizer's state were put together.": header["ranks_per_host"] > 1,
        "The ranks' variances were averaged, and so were their residuals.": live,
        "It was saved in local steps, so weights and momenta were averaged.": header["local_steps"],
        "Residuals restart from zero.": header["compressing"] and not live,
        "None of the optimizer's state is lost.": not header["compressing"],
        "Buffers, the scaler and extra are rank 0's.": resized,
    }
    return " ".join(sentence for sentence, true in sentences.items() if true)


def _ranks(count: int, per_host: int) -> str:
    ranks = f"{count} rank{'s' * (count > 1)}"
    return f"{ranks} in two levels, {per_host} to a host" if per_host > 1 else ranks
