"""What an optimizer's rule works with: the ranks, the parameters, the options and the progress."""

import math
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim import kernels
from compressed_optim.comm.background import Background
from compressed_optim.comm.connect import connect
from compressed_optim.comm.fusing import broadcast
from compressed_optim.comm.grid import Grid
from compressed_optim.comm.hosts import Levels, two_levels
from compressed_optim.comm.transport import Metered, gather_json
from compressed_optim.comm.watched import LostRankError, Watched
from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.notices import notify
from compressed_optim.optim import agreement, averaged, drift, mesh, shards, sharing_writes
from compressed_optim.optim.buffers import Buffers
from compressed_optim.optim.hand_clipping import HandClipping
from compressed_optim.optim.host_share import HostShare
from compressed_optim.optim.mesh_share import MeshShare
from compressed_optim.optim.parameters import Hyperparameters, Parameters, State, indices
from compressed_optim.optim.passes import Passes, count_discard
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.sharded_parameters import ShardedParameters
from compressed_optim.optim.share import Share
from compressed_optim.optim.survey import Claims, Extras, Purpose, Survey
from compressed_optim.optim.writes import Writes

REBUILD_STEPS = 32
Groups = list[dict[str, Any]]


class Run:
    """``options`` are the constructor's, but for the four that every parameter group holds."""

    def __init__(
        self, name: str, groups: Groups, options: dict[str, Any], process_group: object
    ) -> None:
        tensors = [p for group in groups for p in group["params"]]
        if not tensors:
            raise ValueError("optimizer got an empty parameter list")
        self.name, self.groups, self.options = name, groups, options
        self.state: MutableMapping[Tensor, State] = {}  # the optimizer's, like ``groups``
        self.device = device = tensors[0].device
        if (sharded := mesh.widest(tensors)) is not None:
            mesh.require_supported(options, device)
        backend, cuda_aware = options["comm_backend_name"], options["cuda_aware"]
        self.transport = connect(process_group, backend, device, cuda_aware=cuda_aware).inner
        self.mesh: Levels | None = None  # the shards and the replicas, if FSDP has made them
        if sharded is None:
            self.parameters = Parameters(device, options)
        else:
            levels = mesh.levels_of(sharded, self.transport, device)
            self.transport, self.mesh = Grid(levels), self._watching(levels)
            self.parameters = ShardedParameters(device, options, sharded, self.mesh)
        self.watched = Watched(self.transport, options["timeout"])  # for steps
        self.kernels = kernels.select(device)
        self.progress = Progress()
        self.replicas = Metered(self.mesh.between if self.mesh else self.watched)
        self.drift = drift.Drift(self.parameters, self.replicas.inner, options)
        self.writes, self.buffers, self.passes = Writes(), Buffers(), Passes()
        self.hand_clipping = HandClipping()
        self.purpose = Purpose.STEP  # of the surveys that concern gradients
        self.ignored_squares = 0.0  # for those surveys too
        self.has_saved = False
        self.wants_blank = False  # torch has asked a fresh optimizer for the keys of its state
        # With two levels, from a load until the next step:
        self.host_copy: dict[str, Any] | None = None
        self.fall_back: Callable[[Run], None] | None = None
        self.default_max_norm = 0.0  # a config's, which yields to any other clipping
        self.attached = False  # to a DDP model, which offers gradients as it finishes them
        self.expect_identical_gradients = False  # we have averaged some for the script
        # Of the last step:
        self.stepped_together = False  # with all ranks in step()
        self.grad_norm: float | Tensor | None = None  # a tensor is read only if asked for
        self.last_used: tuple[Tensor, object] | None = None  # a parameter, and its gradient's stamp
        self.squared_norms = np.zeros(0)  # by tensor, estimated
        # For a loss scaler:
        self.loss_scale, self.scales_may_differ, self.measured_overflow = 1.0, True, False
        self.scaler_overflowed: bool | None = None  # None without one
        self.discards: set[int] = set()  # recent steps in which all ranks threw gradients away
        # Whether all ranks call get_total_norm, or only some; None until any has.
        self.all_read_norm: bool | None = None
        self.has_read_norm = self.has_stepped = False  # since the last step; since synchronize()
        self._local_streak = 0  # of steps that this rank has skipped alone
        self._noticed: set[str] = set()
        self.join(dict(enumerate(groups)))
        hierarchical = sharded is None and options.get("hierarchical", False)
        self.levels: Levels | None = two_levels(self.transport, hierarchical, device)
        self.share = self.new_share(sliced=True)
        self.writes.accept(self)
        self.hand_clipping.watch(self)
        self._backgrounds: dict[int, Background] = {}  # by number of peers, which a load can change
        if options.get("overlap") and self.share.peers.world_size > 1:
            self.background()  # for its errors
        if sharded is not None and (remark := mesh.remark(sharded, levels, options)):
            self.notify_once("identical", remark)  # the survey would find the same, and know less

    @property
    def max_norm(self) -> float:
        """What a step clips the mean gradient to; 0 if it does not clip."""
        limits = self.options["max_grad_norm"] or self.default_max_norm, self.hand_clipping.max_norm
        return float(min(filter(None, limits), default=0))

    def new_share(self, *, sliced: bool) -> Share:
        if self.mesh:
            return MeshShare(self.parameters, self.kernels, self.mesh)
        if sliced and self.levels:
            return HostShare(self.parameters, self.kernels, self._watching(self.levels))
        return Share(self.parameters, self.kernels, self.watched)

    def background(self) -> Background:
        """With a link of its own to the peers, all of which must make the first call."""
        peers = self.share.peers
        if peers.world_size not in self._backgrounds:
            link = Watched(peers.duplicate(), self.options["timeout"])
            self._backgrounds[peers.world_size] = Background(link, self.device)
        return self._backgrounds[peers.world_size]

    def wait_for_background(self) -> None:
        """Until then, the state may be changing. No other rank need call it."""
        for background in self._backgrounds.values():
            with self.naming_the_step():
                background.wait()

    def join(self, groups: dict[int, dict[str, Any]]) -> None:
        """Take on numbered groups that are in ``self.groups``. Every rank must call it."""
        agreement.require(self, rates=not self.progress.has_skipped_alone)
        self.parameters.add(groups, self.transport)

    def hyperparameters(self) -> Hyperparameters:
        return self.parameters.hyperparameters(self.groups)

    def survey(
        self,
        hyper: Hyperparameters,
        extras: Extras | None = None,
        *,
        alone: bool = False,
        gradients: bool = True,
    ) -> tuple[Column, Survey]:
        """This peer's gradients, and what all ranks know of them. It counts a step to be skipped.

        Args:
            extras: More numbers for each tensor, whose means over peers the survey is to hold.
            alone: Ask no other peer.
            gradients: Without them, the survey only checks the ranks and carries the extras.
        """
        progress = self.progress
        settings = zlib.crc32(np.array(hyper, np.float32).tobytes(), progress.step)
        if checksums := agreement.checksums(self):
            settings = zlib.crc32(repr(checksums).encode(), settings)
        if checked := not alone and self._drift_check_due():
            settings ^= self.drift.checksum(progress.step)
        own = self.parameters.gradients(self.kernels) if gradients else self.parameters.nothing()
        purpose = self.purpose if gradients else Purpose.STEP
        overflowed = bool(self.scaler_overflowed) or not math.isfinite(self.ignored_squares)
        self.writes.look_at_rows(self, alone=alone)
        claims = Claims(
            settings,
            self.writes.checksum(self) ^ (0 if alone else self.buffers.checksum()),
            progress.lacks_state,
            self.has_saved,
            progress.has_skipped_alone,
            self.has_read_norm,
            bool(self.hand_clipping.bounds),
            purpose is Purpose.DISCARD and self.passes.overflowed(),
            purpose,
            self.ignored_squares if gradients else 0.0,
            self.hand_clipping.factor or 1.0,
            purpose is Purpose.DISCARD or (gradients and overflowed),
        )
        grads, survey = self.share.survey(own, progress.step + 1, claims, extras, alone=alone)
        if not (survey.measuring.any or survey.discarding.all):  # or a write may yet be taken back
            self._share_writes(survey)
        if survey.lacks_state and not alone:
            self.replace_missing_state()
            return self.survey(hyper, extras, gradients=gradients)  # the extras depend on the state
        if not alone:
            self._heed_claims(survey, hyper, checked=checked)
            self.drift.watch(survey.stepping)
        if gradients:
            self.scales_may_differ |= alone or survey.discarding.any
            if not survey.measuring.any:
                self._heed_gradients(survey)
        return grads, survey

    @contextmanager
    def keeping_watch(self) -> Iterator[None]:
        """Around a step or an exchange: ends streaks of skips; checks replicas between windows."""
        before = self.progress
        step, skipped, in_window = before.step, before.skipped_steps, before.local_steps > 0
        yield
        if self.progress.step > step and self.progress.skipped_steps == skipped:
            self._local_streak = 0
        if self.progress.step > step:
            self.progress.skip_streak = 0
            self.progress.widest_window = max([before.widest_window, *self.progress.window_lr])
        if in_window and self._drift_check_due():  # the next survey would find them apart again
            self.survey(self.hyperparameters(), gradients=False)

    def count_skip(self, finite: Flags, *, alone: bool = False, discarded: bool = False) -> None:
        progress, number = self.progress, indices(~finite)[0]
        progress.skipped_steps += 1
        progress.skip_streak += not alone
        self._local_streak += alone
        progress.has_skipped_alone |= alone or discarded
        streak = self._local_streak if alone else progress.skip_streak
        if (limit := self.options["max_skipped_steps"]) is not None and streak > limit:
            self._give_up(number, streak, alone=alone)
        if progress.skip_streak == 2:  # the cause may be one replica's weights
            self.drift.check_soon()
        if self.scaler_overflowed is None:  # a scaler finds its scale by overflowing
            who = f"Rank {self.transport.rank}" if alone else "All ranks"
            cause = f"the gradient of {self.parameters.labels[number]} was not finite"
            self.notify_once(
                "skipped",
                f"{who} skipped step {progress.step + 1}: {'' if alone else 'on some rank '}"
                f"{'the script threw its gradients away' if discarded else cause}. stats() counts "
                "this and any further skips.",
            )

    @contextmanager
    def naming_the_step(self) -> Iterator[None]:
        step = self.progress.step + 1
        try:
            yield
        except LostRankError as error:
            raise RuntimeError(
                f"rank {self.transport.rank} lost touch with the others in step {step}: one of "
                "them has died or stalled. The step may be half done, so resume from a "
                f"checkpoint. The transport said: {error}"
            ) from error.__cause__

    def eased(self, hyper: Hyperparameters) -> Hyperparameters:
        """With the lower rates of steps that rebuild missing state.

        Adam's first steps move every coordinate by the whole rate, which would undo training.
        """
        if (left := self.progress.rebuilt_at - self.progress.step) <= 0:
            return hyper
        return hyper._replace(lr=hyper.lr * (1 - (left - 1) / REBUILD_STEPS))

    def notify_once(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            notify(message)

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our threads, and is attached to no model."""
        return vars(self) | {
            "_backgrounds": {},
            "attached": False,
            "passes": Passes(),
            "last_used": None,
        }

    def _watching(self, levels: Levels) -> Levels:
        return Levels(*(Watched(level, self.options["timeout"]) for level in levels))

    def _drift_check_due(self) -> bool:
        return not self.progress.local_steps and self.drift.due(self.progress.step)

    def _give_up(self, number: int, streak: int, *, alone: bool) -> None:
        broken = False
        if (grad := self.parameters.tensors[number].grad) is not None:
            values = (
                shards.local(grad).to_dense().to(torch.promote_types(grad.dtype, torch.float32))
            )
            broken = not (values / self.parameters.grad_scale).square().sum().isfinite()
        flags = [] if alone else gather_json(self.watched, broken, self.device)
        ranks = [self.transport.rank] if alone else [r for r, flag in enumerate(flags) if flag]
        self.progress.skip_streak = self._local_streak = 0
        raise RuntimeError(
            f"step {self.progress.step + 1} was skipped, {streak} times in a row now. The last "
            f"time, the gradient of {self.parameters.labels[number]} or its square was not finite "
            f"{f'on ranks {ranks}' if ranks else 'once all ranks were added up'}. Look at the "
            "data there, lower the learning rate, or raise max_skipped_steps."
        )

    def _share_writes(self, survey: Survey) -> None:
        agreed = survey.same_writes_by_share if self.mesh else survey.same_writes
        if not agreed:
            in_host = self._watching(self.levels).within if survey.alone and self.levels else None
            sharing_writes.share(self, in_host)
        if not survey.alone:
            self.writes.finish(self)
            self.buffers.share(self.watched, self.device, agreed=agreed)

    def _heed_gradients(self, survey: Survey) -> None:
        alone, peers = survey.alone, self.share.peers.world_size
        self.stepped_together = not (alone or survey.discarding.any)
        if survey.discarding.all and not alone:  # so nobody is taking a step
            if not (self.passes.measured or survey.discards_overflow):
                count_discard(self)
            return
        if not alone and survey.read_norm.any and self.all_read_norm is not False:
            self.all_read_norm = survey.read_norm.all
        whole = alone or peers == 1
        self.squared_norms = survey.mean_squared_norms if whole else survey.squared_norms
        self.grad_norm = (survey.mean_squared_norm if whole else survey.squared_norm) ** 0.5
        if not survey.finite.all():
            self.count_skip(survey.finite, alone=alone, discarded=survey.discarding.any)
        elif not (alone or self.expect_identical_gradients) and survey.peers_look_identical(peers):
            self.notify_once("identical", averaged.notice())

    def _heed_claims(self, survey: Survey, hyper: Hyperparameters, *, checked: bool) -> None:
        self.has_saved = False
        self.progress.has_skipped_alone |= survey.has_skipped_alone
        self.fall_back = None
        if survey.same_settings:
            pass
        elif survey.discarding.any or survey.measuring.only_some:  # at other places in the script
            self.drift.check_soon()
        else:  # replicas would drift apart; find out why, and raise
            agreement.require(self, rates=not survey.has_skipped_alone)
            # Where rates differ in every step, they say nothing of the weights.
            due = not survey.has_skipped_alone or agreement.follow_first_rank(self, hyper, checked)
            if due and not self.progress.local_steps:
                self.progress.repairs += self.drift.settle(
                    self.progress.step, self.share, self.state
                )
        if survey.saved.only_some and self.mesh:
            self.notify_once(
                "slices",
                "Only some ranks called state_dict(), but each holds just its shard of the "
                "optimizer's state. Use save_checkpoint or torch.distributed.checkpoint.",
            )

    def replace_missing_state(self) -> None:
        """Some rank lacks its slice, so all give theirs up. Every rank must call it."""
        old = self.progress
        self.state.clear()
        self.progress = Progress(
            old.step, old.skipped_steps, bytes_sent=old.bytes_sent, repairs=old.repairs
        )
        copies = [t for n in range(len(self.parameters)) for t in self.parameters.copies(n)]
        broadcast(copies, self.watched)  # local steps may have parted them
        fall_back, self.fall_back = self.fall_back, None
        if all(gather_json(self.watched, bool(fall_back), self.device)) and fall_back:
            fall_back(self)
            return
        self.progress.rebuilt_at = old.step + REBUILD_STEPS
        notify(
            "The optimizer's state was saved in slices, one per rank of a host, and not every rank "
            f"has loaded the slice that it needs. The next {REBUILD_STEPS} steps are exact, and "
            "rebuild the state while the learning rate rises to its value. For an exact resume, "
            "save and load each rank's own state, with the same ranks per host."
        )
