import json
import math
import sys

import numpy as np
import pytest

from benchmarks import kernels as benchmark
from benchmarks.steps import mirrored
from benchmarks.steps.mirrored import MODELS
from compressed_optim.comm import buckets
from compressed_optim.comm.buckets import plan
from compressed_optim.kernels.tables import Slices


def test_the_models_have_the_sizes_of_their_names():
    assert MODELS["124M"].size() == pytest.approx(124e6, rel=0.01)
    assert MODELS["1B"].size() == pytest.approx(1e9, rel=0.01)


@pytest.mark.parametrize("nccl", [False, True])
@pytest.mark.parametrize("model", MODELS.values())
def test_both_ranks_chunks_have_one_layout_so_the_mirror_sends_sound_messages(model, nccl):
    sizes = np.array([math.prod(shape) for shape in model.shapes()])
    for bucket in plan(Slices.whole(sizes, sizes > 0), rank=0, world_size=2, nccl=nccl):
        mirrored = bucket.others.rows - [len(sizes) // 2, 0, 0, bucket.chunk_bytes]
        assert mirrored.tolist() == bucket.owned.rows.tolist()


def test_under_nccl_a_step_queues_little_and_uploads_only_what_has_changed(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    monkeypatch.setattr(buckets, "MIN_CHUNK_BYTES", 100)
    figures = mirrored.host_without_a_gpu(MODELS["toy"])
    assert 5 <= figures["launches"] < 6
    assert 3 <= figures["collectives"] < 4
    assert 2 <= figures["uploads"] < 2.3


def test_a_toy_model_gets_a_figure_for_the_step_and_for_each_large_kernel(
    device, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    options = f"--device={device.type}", "--models=toy", "--rounds=2"
    monkeypatch.setattr(sys, "argv", ["kernels", *options])
    benchmark.main()
    path = tmp_path / "runs" / "benchmarks" / f"kernels-{device.type}.json"
    run = json.loads(path.read_text())["runs"]["toy"]
    large = {"statistics", "pack_update", "apply_update", "adamw"}
    assert set(run["bandwidth_over_copy"]) == large
    assert all(row["median"] > 0 for row in [run["ratio"], *run["bandwidth_over_copy"].values()])
