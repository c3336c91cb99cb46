"""Hosts with a disk each, which is a folder named after the host."""

import errno
import shutil
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim.checkpoints import folder, store
from compressed_optim.comm import transfer
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.crashes import crashes, flip, restored, truncate
from tests.checkpoints.runs import IN_WINDOW, KINDS, UNLIKE_DEEPSPEED, Job, assert_same, on
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")
REBUILT = pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")


def run(root, hosts, until, kind="adam", *, load=True, save=True, seed=0):
    """Returns each rank's job, with the ``extra`` and the step that it loaded."""

    def work(transport):
        job, disk = Job(transport, kind, seed=seed), root / hosts[transport.rank]
        job.extra = job.load(disk) if load else None
        job.loaded = job.step
        job.train(until)
        if save:
            job.save(disk, extra={"rank": transport.rank})
        job.optimizer.synchronize()
        return job

    return on(hosts, work)


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def saved_step(disk):
    return folder.read_manifest(disk)["step"]


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        *((kind, "ab", "ab") for kind in KINDS),
        ("local", "aabb", "aabb"),
        ("local", "aab", "aab"),
        ("adam", "abc", "cab"),
        ("overlap", "aabb", "bbaa"),
    ],
)
@pytest.mark.filterwarnings("ignore:Every rank sends its own bits")
def test_with_all_files_a_run_goes_on_bit_for_bit_whichever_host_has_them(
    tmp_path, kind, before, after
):
    whole = run(tmp_path, before, 14, kind, load=False, save=False)
    run(tmp_path, before, IN_WINDOW, kind, load=False)
    resumed = run(tmp_path, after, 14, kind, seed=1)
    assert_same([job.snapshot() for job in resumed], [job.snapshot() for job in whole])
    assert [job.extra for job in resumed] == [{"rank": rank} for rank in range(len(after))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("before", "after"),
    [("abc", "bc"), ("ab", "xb"), ("ab", "xyb"), ("aabb", "xxbb"), ("aabb", "b")],
)
def test_what_any_one_host_has_resumes_all(tmp_path, kind, before, after):
    saving = run(tmp_path, before, IN_WINDOW, kind, load=False)
    with pytest.warns(CompressedOptimWarning, match="has no files of ranks"):
        resumed = run(tmp_path, after, IN_WINDOW + 4, kind, seed=1)
    assert_identical([job.weights() for job in resumed])
    assert {job.loaded for job in resumed} == {IN_WINDOW}
    assert len({job.scheduler.last_epoch for job in resumed}) == 1
    assert {job.optimizer.stats()["repairs"] for job in resumed} == {0}
    if "published" not in kind:  # whose early steps are many learning rates long
        assert (resumed[0].weights() - saving[0].weights()).abs().mean() < 0.08
    assert {saved_step(tmp_path / host) for host in after} == {IN_WINDOW + 4}


@REBUILT
def test_on_another_number_of_ranks_all_get_the_same_extra(tmp_path):
    run(tmp_path, "abc", 5, load=False)
    assert [job.extra for job in run(tmp_path, "cb", 5)] == [{"rank": 1}] * 2


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_saving_and_resuming_send_next_to_nothing(tmp_path, hosts):
    def work(transport):
        job = Job(transport, shapes=[(), (2, 3, 200, 200), (7,)]).train(5)
        before, disk = job.optimizer.stats()["bytes_sent"], tmp_path / hosts[transport.rank]
        job.save(disk)
        job.load(disk)
        return job.optimizer.stats()["bytes_sent"] - before

    most = max(on(hosts, work))
    assert 0 < most < sum(map(len, files(tmp_path / "b").values())) / 200


@REBUILT
@pytest.mark.parametrize("hosts", ["ab", "ba"])
def test_a_stale_host_fetches_the_newest_and_keeps_it(tmp_path, hosts, capsys):
    run(tmp_path, "ab", 4, load=False)
    run(tmp_path, "b", 8)
    trained = files(tmp_path / "b")
    assert [job.loaded for job in run(tmp_path, hosts, 8, save=False)] == [8, 8]
    assert files(tmp_path / "b") == trained
    assert "Fetching shared.pt: 100%" in capsys.readouterr().err
    assert run(tmp_path, "a", 8)[0].loaded == 8


@REBUILT
def test_a_host_that_has_saved_more_often_is_not_taken_for_newer(tmp_path):
    run(tmp_path, "ab", 2, load=False)
    run(tmp_path, "a", 12)
    for step in range(3, 8):
        run(tmp_path, "b", step)
    assert run(tmp_path, "ba", 12)[0].loaded == 12


@REBUILT
def test_a_rollback_stands_against_the_checkpoint_it_replaced_and_is_otherwise_never_guessed_at(
    tmp_path,
):
    run(tmp_path, "ab", 4, load=False)
    shutil.copytree(tmp_path / "a", tmp_path / "kept")
    run(tmp_path, "ab", 9)
    (job := Job()).load(tmp_path / "kept")
    job.train(5).save(tmp_path / "a")
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    assert run(tmp_path, "ba", 6)[0].loaded == 5
    with pytest.raises(ValueError, match="step 9, but rank 0 was rolled back from step 9"):
        run(tmp_path, "ac", 7)
    run(tmp_path, "c", 10)
    assert run(tmp_path, "ac", 10)[0].loaded == 10


def test_two_runs_are_an_error_that_names_both(tmp_path):
    ids = [
        run(tmp_path, host, 3 + n, load=False)[0].optimizer.run_id for n, host in enumerate("ab")
    ]
    before = files(tmp_path)
    named = f"rank 0 has run {ids[0]} at step 3, and rank 1 has run {ids[1]} at step 4"
    with pytest.raises(ValueError, match=named):
        run(tmp_path, "ab", 9)
    assert files(tmp_path) == before


def test_a_checkpoint_that_was_copied_to_every_host_by_hand_resumes_exactly(tmp_path):
    whole = run(tmp_path, "aa", 8, load=False, save=False)
    run(tmp_path, "aa", 5, load=False)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    truncate(*tmp_path.glob("b/*/rank-1.pt"))  # the copy was interrupted

    def work(transport):
        (job := Job(transport)).load(tmp_path / "ab"[transport.rank])
        return job.train(8).weights()

    assert_identical([whole[0].weights(), *on("aa", work)])


@pytest.mark.parametrize("same_run", [True, False])
def test_a_crash_in_a_save_leaves_all_hosts_the_old_checkpoint_or_the_new(tmp_path, same_run):
    run(tmp_path / "run", "ab", 4, load=False)
    with crashes(tmp_path / "run") as moments:
        run(tmp_path / "run", "ab", 6, load=same_run)
    disks = (restored(each, tmp_path / str(number)) for number, each in enumerate(moments))
    steps = [run(root, "ab", 0, save=False)[1].loaded for root in disks]
    assert steps == sorted(steps)
    assert set(steps) == {4, 6}


@REBUILT
def test_a_crash_in_a_fetch_loses_nothing(tmp_path):
    run(tmp_path / "run", "ab", 4, load=False)
    run(tmp_path / "run", "b", 6)
    with crashes(tmp_path / "run") as moments:
        run(tmp_path / "run", "ab", 0, save=False)
    assert len(moments) > 4
    for number, each in enumerate(moments):
        assert run(restored(each, tmp_path / f"{number}"), "ab", 0)[0].loaded == 6
        assert run(restored(each, tmp_path / f"{number} alone"), "a", 0)[0].loaded in (4, 6)


@REBUILT
def test_a_damaged_file_does_not_replace_a_stale_hosts_checkpoint(tmp_path):
    run(tmp_path, "ab", 4, load=False)
    run(tmp_path, "b", 6)
    flip(*tmp_path.glob("b/*/shared.pt"))
    with pytest.raises(ValueError, match=r"shared\.pt is truncated or corrupted"):
        run(tmp_path, "ab", 9)
    assert run(tmp_path, "a", 0)[0].loaded == 4


def test_the_newest_complete_checkpoint_counts(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        run(tmp_path, "ab", 4, load=False)
        run(tmp_path, "b", 6)
    next(tmp_path.glob("b/*/shared.pt")).unlink()
    with pytest.warns(CompressedOptimWarning) as seen:
        assert run(tmp_path, "ab", 0, save=False)[1].loaded == 4
    assert "goes on from the checkpoint of step 4" in str(seen[0].message)
    assert saved_step(tmp_path / "b") == 6


@REBUILT
def test_a_full_disk_raises_on_all_but_the_other_hosts_save(tmp_path, monkeypatch):
    def sync(path, real=store.sync):
        if tmp_path / "a" in path.parents:
            raise OSError(errno.ENOSPC, "No space left")
        real(path)

    run(tmp_path, "ab", 4, load=False)
    before = files(tmp_path / "a")
    with monkeypatch.context() as patch:
        patch.setattr(store, "sync", sync)
        with pytest.raises(OSError, match=r"\(rank 0\).*No space left. The other hosts have saved"):
            run(tmp_path, "ab", 6)
        assert run(tmp_path, "ab", 0, save=False)[0].loaded == 6
    assert files(tmp_path / "a") == before


@REBUILT
def test_whichever_hosts_meet_go_on_from_the_furthest_of_them(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(transfer, "FEWEST_BYTES", 2**12)
    meetings = st.permutations("abcd").flatmap(lambda p: st.sampled_from([p[:1], p[:2], p[:3]]))

    @settings(max_examples=10)
    @given(st.lists(st.tuples(meetings, st.sampled_from("abcdx")), min_size=2, max_size=4))
    def check(history):
        root = tmp_path_factory.mktemp("disks")
        run(root, "abcd", 4, load=False)
        steps = dict.fromkeys("abcd", 4)
        for hosts, wiped in history:
            shutil.rmtree(root / wiped, ignore_errors=True)
            steps[wiped] = 0
            if not (furthest := max(steps[host] for host in hosts)):
                with pytest.raises(FileNotFoundError):
                    run(root, hosts, 0)
                continue
            jobs = run(root, hosts, furthest + 1)
            assert {job.loaded for job in jobs} == {furthest}
            assert all(torch.equal(job.weights(), jobs[0].weights()) for job in jobs)
            steps |= dict.fromkeys(hosts, furthest + 1)

    check()
