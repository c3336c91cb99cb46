"""A second device for a machine that has only the CPU.

Its tensors lie in ordinary memory, so kernels and gloo work on them. While ``Accelerator`` is
entered they report ``DEVICE``, and obey a GPU's rules.
"""

import contextlib
import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from compressed_optim import kernels
from compressed_optim.kernels.tables import TensorList
from compressed_optim.params import parameters

DEVICE, CPU, GPU = torch.device("cpu", 1), torch.device("cpu"), torch.device("cuda", 0)
MESSAGE_BYTES = 8192  # for what the ranks tell each other
# They also work across devices. Properties are among them.
_ALLOCATE_NOTHING = {"__get__", "__set__", "__hash__", "copy_", "data_ptr", "numel", "view"}
_ALLOCATE_NOTHING |= {"detach", "is_contiguous", "_has_compatible_shallow_copy_type"}


def _storage(tensor):
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _is_there(tensor):
    return hasattr(_storage(tensor), "on_accelerator")


class Accelerator(TorchFunctionMode):
    """One rank's. It counts the bytes that are allocated on ``DEVICE``."""

    def __init__(self):
        super().__init__()
        self.allocated = self.peak = 0
        self.strict = False

    @contextlib.contextmanager
    def checking(self):
        """Refuse to mix devices, and start a new peak. A step cannot be checked like this.

        It shares NumPy's memory with a device whose type is the CPU's.
        """
        self.strict, self.peak = True, self.allocated
        try:
            yield
        finally:
            self.strict = False

    def take(self, tensor):
        """From now on its memory is on the device."""
        if not _is_there(tensor):
            storage = _storage(tensor)
            storage.on_accelerator = True
            if tensor.dtype is not torch.int64:  # for checksums, which go a bounded piece at a time
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return tensor

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if func == Tensor.device.__get__:
            return DEVICE if _is_there(args[0]) else func(*args)
        if name in _ALLOCATE_NOTHING:
            return func(*args, **kwargs)
        tensors = [*_tensors([args, *kwargs.values()])]
        there = any(map(_is_there, tensors))
        target = _target(name, args, kwargs)
        if self.strict and there and target is None:
            if name in ("numpy", "__array__"):
                raise TypeError(f"cannot convert a tensor on {DEVICE} to NumPy")
            if any(t.dim() and not _is_there(t) for t in tensors):
                raise RuntimeError(f"{name} got tensors on both {DEVICE} and {CPU}")
        if name == "to" and target == DEVICE:  # or torch would copy what is there already
            args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
        result = func(*args, **kwargs)
        wanted = there if target is None else target == DEVICE
        if name in ("to", "cpu") and result is args[0] and wanted != _is_there(result):
            result = result.clone()
        for tensor in _tensors([result]) if wanted else ():
            if not _is_there(tensor) and all(_storage(t) is not _storage(tensor) for t in tensors):
                self.take(tensor)
        return result


def adapt_kernels(monkeypatch):
    """Give the device kernels of its own. Tensor lists tell devices apart only by their types."""
    build = TensorList.__init__

    def select(device):
        found = kernels.select(CPU if device == DEVICE else device)
        if device == DEVICE:
            found.device = DEVICE
        return found

    def checked(self, tensors, sizes, dtype, device, *args, **kwargs):
        if getattr(torch.overrides._get_current_function_mode(), "strict", False):
            assert {t.device for t in tensors if t is not None} <= {device}
        build(self, tensors, sizes, dtype, device, *args, **kwargs)

    monkeypatch.setattr(TensorList, "__init__", checked)
    monkeypatch.setattr(parameters, "select", select)


def moved(saved, device):
    """As ``torch.load`` would give it with that ``map_location``."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), saved)


def state_tensors(optimizer):
    """Each with its key. Torch's optimizers keep their step counts on the CPU."""
    rule = optimizer.rule
    states = [*rule.state.by_parameter.values(), *(optimizer.state.values() if rule.inner else ())]
    states += [{"master": master} for master in rule.placement.parameters.masters.values()]
    pairs = (pair for state in states for pair in state.items())
    return [(key, value) for key, value in pairs if torch.is_tensor(value) and key != "step"]


@contextlib.contextmanager
def loading(optimizer, device, offloaded=()):
    """Around a load into a fresh optimizer, which may put only its own state on the device."""
    accelerator = torch.overrides._get_current_function_mode()
    with checking():
        before = accelerator and accelerator.allocated
        yield
    tensors = state_tensors(optimizer)
    assert tensors
    assert [
        (k, t.device) for k, t in tensors if t.device != (CPU if k in offloaded else device)
    ] == []
    if accelerator:
        own = sum(tensor.nbytes for key, tensor in tensors if key not in offloaded)
        assert accelerator.peak - before <= own + MESSAGE_BYTES, (accelerator.peak - before, own)


def checking():
    accelerator = torch.overrides._get_current_function_mode()
    return accelerator.checking() if accelerator else contextlib.nullcontext()


def using(device):
    return Accelerator() if device == DEVICE else contextlib.nullcontext()


def _target(name, args, kwargs):
    """The device that a call names, if any."""
    if name == "cpu":
        return CPU
    named = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    if name == "to" and isinstance(named[-1], Tensor):
        return DEVICE if _is_there(named[-1]) else CPU
    return next((torch.device(d) for d in named if isinstance(d, str | torch.device)), None)
