"""Ranks are threads here, so that they can stand on several hosts."""

import pytest

from compressed_optim import OneBitAdam
from compressed_optim.checkpoints import rank_files
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.crashes import crashes, flip, restored, truncate
from tests.helpers import assert_identical, parameters, take_steps


def run(hosts, work):
    def rank(transport):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        return work(optimizer, params, transport.rank)

    return simulate(len(hosts), rank, hosts=hosts)


def save_after(steps, hosts, folder_of):
    """Returns each rank's weights when it saved, and three steps later."""

    def work(optimizer, params, rank):
        take_steps(optimizer, params, steps, rank)
        rank_files.save(optimizer, folder_of(rank))
        weights = [p.detach().clone() for p in params]
        return weights, take_steps(optimizer, params, range(steps, steps + 3), rank)[-1]

    return run(hosts, work)


def resume(weights, hosts, folder_of):
    def work(optimizer, params, rank):
        for p, saved in zip(params, weights, strict=True):
            p.data.copy_(saved)
        optimizer.load_state_dict(rank_files.read(optimizer, folder_of(rank), 4))
        return take_steps(optimizer, params, range(4, 7), rank)[-1], optimizer.stats()

    return run(hosts, work)


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_the_same_ranks_resume_exactly_from_disks_of_their_own(tmp_path, hosts):
    def folder_of(rank):
        return tmp_path / hosts[rank]

    (weights, end), *_ = save_after(4, hosts, folder_of)
    assert_identical([end, *(result for result, _ in resume(weights, hosts, folder_of))])


@pytest.mark.parametrize(("before", "after"), [("aabb", "abc"), ("ab", "aabb"), ("aabb", "abcd")])
def test_other_ranks_go_on_compressing_from_the_pooled_state(tmp_path, before, after):
    (weights, _), *_ = save_after(4, before, lambda _: tmp_path)
    with pytest.warns(CompressedOptimWarning, match="state that differed by rank was averaged"):
        results = resume(weights, after, lambda _: tmp_path)
    assert_identical([result for result, _ in results])
    assert {(stats["step"], stats["phase"]) for _, stats in results} == {(7, "compressed")}


def test_a_folder_without_the_files_gives_nothing(tmp_path):
    assert run("ab", lambda optimizer, *_: rank_files.read(optimizer, tmp_path, 4)) == [None, None]


def test_a_file_of_another_save_counts_as_lost(tmp_path):
    (weights, _), *_ = save_after(4, "ab", lambda _: tmp_path)
    save_after(3, "ab", lambda rank: tmp_path if rank else tmp_path / "elsewhere")
    with pytest.warns(CompressedOptimWarning, match=r"has no files of ranks \[1\]"):
        assert_identical([result for result, _ in resume(weights, "ab", lambda _: tmp_path)])


def test_a_shard_that_no_host_has_is_named(tmp_path):
    (weights, _), *_ = save_after(4, "aabb", lambda _: tmp_path)
    for rank in (1, 3):
        (tmp_path / f"compressed_optim_rank{rank}.pt").unlink()
    with pytest.raises(OSError, match=r"rank1\.pt is missing, and no other host has that shard"):
        resume(weights, "aabb", lambda _: tmp_path)


@pytest.mark.parametrize("damage", [flip, truncate])
@pytest.mark.parametrize("hosts", ["ab", "a"])
def test_a_damaged_file_is_named_on_every_rank(tmp_path, damage, hosts):
    def work(optimizer, *_):
        with pytest.raises(ValueError, match=r"rank1\.pt is truncated or corrupted"):
            rank_files.read(optimizer, tmp_path, 4)

    save_after(4, "ab", lambda _: tmp_path)
    damage(tmp_path / "compressed_optim_rank1.pt")
    run(hosts, work)


def test_a_crash_leaves_the_old_files_until_every_rank_has_written_its_new_one(tmp_path):
    folder = tmp_path / "run"
    (weights, end), *_ = save_after(4, "ab", lambda _: folder)
    old = {file.relative_to(folder): file.read_bytes() for file in folder.iterdir()}
    with crashes(folder) as moments:
        save_after(5, "ab", lambda _: folder)
    for files in moments:
        assert all(files[name] in (old[name], moments[-1][name]) for name in old)
    writing = [files for files in moments if old.items() <= files.items()]
    assert len(writing[-1]) == 4
    restored(writing[-1], tmp_path / "left")
    assert_identical(
        [end, *(final for final, _ in resume(weights, "ab", lambda _: tmp_path / "left"))]
    )


def test_no_rank_replaces_its_file_if_another_cannot_write(tmp_path):
    (weights, end), *_ = save_after(4, "ab", lambda _: tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(OSError, match="rank 1"):
        save_after(5, "ab", lambda rank: before[0] if rank else tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    assert_identical([end, *(final for final, _ in resume(weights, "ab", lambda _: tmp_path))])
