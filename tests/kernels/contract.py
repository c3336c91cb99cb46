"""Every operation on seeded inputs, so that any back end can be held to the reference's bits."""

import itertools

import numpy as np
import torch

from compressed_optim.kernels import wire
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.reference import ReferenceKernels, rounded
from compressed_optim.kernels.tables import Coefficients, Mirror, Scalars, Slices, TensorList

CPU = torch.device("cpu")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
GUARD = 48  # elements on each side of a tensor, which no kernel may touch

# Around the edges of a vector, a word, a row, a block and a tile.
EDGE_SIZES = [0, 1, 3, 4, 7, 9, 15, 17, 31, 32, 33, 127, 129, 1023, 1024, 1025, 2100, 4097, 16385]
EDGE_SIZES += [65536 + 5000]
KINDS = ["normal", "wide", "sparse", "broken"]
# Ties of both 16-bit types, and the ends of their ranges.
EXTREMES = torch.tensor([2049, 2051, 257, 259, 65519, 65520, 3.4e38, 2**-25, 1e-40, 0, np.inf])
EXTREMES = torch.cat([EXTREMES, -EXTREMES, torch.tensor([np.nan])])


class Inputs:
    """Random lists and messages. Remembers their memory, guards included.

    They are drawn on the CPU, so they are the same on any device. Each tensor starts ``shift``
    elements past an aligned address; None draws a shift for each.
    """

    def __init__(self, sizes, seed, kind, device=CPU, grad_dtypes=(F32,), shift=1):
        self.device, self.grad_dtypes, self.shift = device, grad_dtypes, shift
        self.sizes = np.array(sizes, np.int64)
        self.random = torch.Generator().manual_seed(seed)
        self.kind = kind
        self.memory = []
        everything = np.ones(len(sizes), bool)
        self.bits = self.halves(Slices.whole(self.sizes, everything))
        self.floats = self.halves(Slices.whole(self.sizes, everything, wire.BFLOAT16))
        self.exact = self.halves(Slices.whole(self.sizes, everything, wire.FLOAT32))
        typical = Scalars(0.9, 0.1, 0.99, 0.01, 3.1, 1.3, 1e-8, 0.999, 0.01, 1e-12, 0.05)
        self.table = Coefficients(
            Scalars(*(value * (1 - self.uniform(len(sizes)).numpy() / 5) for value in typical))
        )

    @staticmethod
    def halves(slices):
        """Cuts long tensors in two, so that slices also start inside a tensor."""
        rows, block, step = [], wire.BLOCK, slices.wire.size(wire.BLOCK)
        for tensor, _, count, offset in slices.rows.tolist():
            if count > block:
                rows += [(tensor, 0, block, offset), (tensor, block, count - block, offset + step)]
            else:
                rows += [(tensor, 0, count, offset)]
        return Slices(np.array(rows, np.int64), slices.sizes, slices.wire, slices.length)

    def uniform(self, shape):
        return torch.rand(shape, generator=self.random)

    def values(self, count):
        x = torch.randn(count, generator=self.random)
        if self.kind == "wide":  # beyond float16's range at both ends
            return x * 10 ** (self.uniform(count) * 18 - 12)
        if self.kind == "sparse":  # zeros of both signs, and float16's subnormals
            return x * (self.uniform(count) < 0.02) * 1e-5
        return x

    def keep(self, values):
        """A copy between guards."""
        first = GUARD + (self.choose([0, 0, 0, 1, 2, 3, 4]) if self.shift is None else self.shift)
        memory = torch.full((first + len(values) + GUARD,), 77, dtype=values.dtype)
        memory[first : first + len(values)] = values
        self.memory.append(memory.to(self.device))
        return self.memory[-1][first : first + len(values)]

    def choose(self, options):
        return options[int(self.uniform(()) * len(options))]

    def gradients(self, **options):
        return self.tensors(accepts=self.grad_dtypes, **options)

    def tensors(self, dtype=F32, *, positive=False, every=1, breakable=False, accepts=()):
        tensors = []
        for number, size in enumerate(self.sizes.tolist()):
            x, own = self.values(size), self.choose(accepts) if accepts else dtype
            x = x.abs() + 1e-8 if positive else x.clamp(-6e4, 6e4) if own is F16 else x
            if breakable and self.kind == "broken" and size:
                x[size // 2] = (np.nan, np.inf, -1e30)[number % 3]
            tensors.append(self.keep(x.to(own)) if every and number % every == 0 else None)
        return TensorList(tensors, self.sizes, dtype, self.device, accepts)

    def masters(self, *, extreme=False):
        """Parameters of every type. Here and there, a mirror differs from its master."""
        param, mirrors = self.tensors(), []
        for master in param.tensors:
            if extreme:
                some = EXTREMES[torch.randperm(len(EXTREMES), generator=self.random)]
                master[: len(some)] = some[: len(master)]
            dtype = self.choose([None, BF16, F16, BF16, F16])
            edited = self.uniform(len(master)) < 0.05
            values = self.values(len(master)).where(edited, master.cpu().nan_to_num())
            mirrors.append(dtype and self.keep(rounded(values, dtype)))
        return param.mirrored(Mirror(mirrors, self.sizes, self.device))

    def payload(self, count):
        if not count:
            return torch.zeros(0, dtype=torch.uint8)
        blocks = wire.blocks(count)
        negative = self.uniform((blocks, wire.BLOCK)) < 0.5
        return wire.encode(negative, self.values(blocks).abs(), count)

    def packed_tensors(self):
        tensors = [self.keep(self.payload(size)) for size in self.sizes.tolist()]
        return TensorList(tensors, self.sizes, torch.uint8, self.device)

    def masks(self, every=1):
        """Some blocks have no bit set, some a few, and some all."""
        tensors = []
        for number, size in enumerate(self.sizes.tolist()):
            blocks = wire.blocks(size)
            density = torch.tensor([self.choose([0, 0.01, 0.5, 1]) for _ in range(blocks)])
            bits = self.uniform((blocks, wire.BLOCK)) < density[:, None]
            bits.view(-1)[size:] = False
            mask = wire.encode(bits, torch.zeros(blocks), size) if size else self.payload(0)
            tensors.append(self.keep(mask) if number % every == 0 else None)
        return TensorList(tensors, self.sizes, torch.uint8, self.device)

    def message(self):
        return torch.cat([self.payload(size) for size in self.sizes.tolist()]).to(self.device)

    def roles(self, replicas):
        """Sending to owners, and owning."""
        messages = torch.stack([self.message() for _ in range(replicas)])
        return None, Received(messages, int(self.uniform(()) * replicas))

    def float_message(self, dtype=BF16):
        return self.keep(self.values(int(self.sizes.sum())).abs().to(dtype)).view(torch.uint8)

    def out(self, slices):
        word = {2: torch.int16, 4: torch.int32}[slices.wire.word_bytes]
        poison = torch.full((slices.message_bytes // word.itemsize,), 0x4D4D, dtype=word)
        return self.keep(poison).view(torch.uint8)


def statistics(k, i, replicas):
    report = k.statistics(
        i.gradients(every=1 + replicas % 2, breakable=True), seed=2**33 + replicas
    )
    i.memory.append(report.nan_to_num(nan=-1.0))  # a NaN's own bits are the processor's choice


def adamw(k, i, replicas):
    variance, maximum = i.tensors(positive=True), i.tensors(positive=True, every=2)
    k.adamw(i.bits, i.table, i.tensors(), i.gradients(), i.tensors(), variance, maximum)


def derived_statistics(k, i, replicas):
    variance, some = i.tensors(positive=True), 1 + replicas % 2
    reports = [
        k.adamw_statistics(
            i.table, i.tensors(), i.gradients(), i.tensors(every=some), variance, replicas
        ),
        k.update_statistics(
            i.table, i.gradients(every=some), variance, i.tensors(BF16, positive=True), 1
        ),
    ]
    i.memory += [report.cpu() for report in reports]


def local_steps(k, i, replicas):
    state = i.tensors(positive=True), i.tensors(BF16, positive=True), i.tensors(F16)
    k.local_step(i.bits, i.table, i.tensors(), i.gradients(), *state)
    for received in i.roles(replicas):
        state = i.tensors(), i.tensors(F16)
        k.pack_pseudo_gradient(i.bits, i.table, i.tensors(), *state, i.out(i.bits), received)


def pack(k, i, replicas):
    for dtype, received in itertools.product((F32, F16), i.roles(replicas)):
        k.pack(i.bits, i.gradients(breakable=True), i.tensors(dtype), i.out(i.bits), received)


def pack_update(k, i, replicas):
    kept = i.tensors(F16), i.tensors(F16, every=0)
    for floats, received in itertools.product(kept, i.roles(replicas)):
        state = i.tensors(positive=True), i.tensors(BF16, positive=True), i.packed_tensors(), floats
        for denominator in state[1].tensors:  # so that whole vectors also need no guard
            denominator[len(denominator) // 2 :] += 2
        grad = i.gradients()
        k.pack_update(i.bits, i.table, grad, *state, i.tensors(F16), i.out(i.bits), received)


def average(k, i, replicas):
    for received in filter(None, i.roles(replicas)):
        k.average(i.bits, i.tensors(F16), i.out(i.bits), received)


def unpack(k, i, replicas):
    k.unpack(i.bits, i.tensors(), i.message())


def apply_update(k, i, replicas):
    for bits in i.packed_tensors(), i.tensors(torch.uint8, every=0):
        k.apply_update(i.bits, i.table, i.tensors(), bits, i.message())
    k.apply_update(i.bits, i.table, i.masters(), bits, i.message(), i.masks(every=1 + replicas % 2))


def find_nonzero(k, i, replicas):
    for grads, variances in (1, 0), (2, 1), (0, 2):
        lists = i.gradients(every=grads, breakable=True), i.tensors(every=variances)
        for values in (t for each in lists for t in each.tensors if t is not None):
            values *= (i.uniform(len(values)) < i.choose([0, 0.002, 0.5])).to(i.device)
        k.find_nonzero(i.bits, *lists, i.masks(), i.out(i.bits))


def mirrored_steps(k, i, replicas):
    state = i.tensors(), i.tensors(positive=True), i.tensors(every=0)
    k.adamw(i.bits, i.table, i.masters(), i.gradients(), *state)
    state = i.tensors(positive=True), i.tensors(BF16, positive=True), i.tensors(F16)
    k.local_step(i.bits, i.table, i.masters(), i.gradients(), *state)
    k.apply_update(i.bits, i.table, i.masters(), i.packed_tensors(), i.message())


def mirrors(k, i, replicas):
    k.follow(i.bits, i.masters(extreme=True))
    k.reflect(i.bits, i.masters(extreme=True))


def pack_variance(k, i, replicas):
    grad, variance = i.gradients(every=2), i.tensors(positive=True)
    k.pack_variance(i.floats, i.table, grad, variance, i.out(i.floats))


def average_variance(k, i, replicas):
    received = torch.stack([i.float_message() for _ in range(replicas)])
    k.average_variance(i.floats, i.table, received, i.out(i.floats))


def collect(k, i, replicas):
    for table in None, i.table:
        k.collect(i.exact, i.gradients(every=1 + replicas % 2), i.out(i.exact), table)


def store(k, i, replicas):
    k.store(i.floats, i.tensors(BF16), i.float_message())
    k.store(i.exact, i.tensors(), i.float_message(F32))
    k.store(i.bits, i.packed_tensors(), i.message())


OPERATIONS = [
    statistics,
    adamw,
    derived_statistics,
    local_steps,
    pack,
    pack_update,
    average,
    unpack,
    apply_update,
    find_nonzero,
    mirrored_steps,
    mirrors,
    pack_variance,
    average_variance,
    collect,
    store,
]


def assert_matches_reference(
    kernels, operation, sizes, *, seed=0, kind="normal", replicas=2, shift=1
):
    expected, actual = (
        Inputs(sizes, seed, kind, device, kernels.grad_dtypes, shift)
        for device in (CPU, kernels.device)
    )
    operation(ReferenceKernels(), expected, replicas)
    operation(kernels, actual, replicas)
    for number, (want, got) in enumerate(zip(expected.memory, actual.memory, strict=True)):
        wrong = (want.view(torch.uint8) != got.cpu().view(torch.uint8)).flatten().nonzero()
        assert not len(wrong), f"buffer {number} ({want.dtype}) differs from byte {wrong[0]}"
