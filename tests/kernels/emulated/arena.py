"""A job and all the memory that it can reach, as one image that an emulator can load."""

import numpy as np
import torch

from compressed_optim.kernels import cpu
from compressed_optim.kernels.native import MAX_LISTS

ADDRESS = 0x1000000  # where the emulated processor sees the image; the job comes first
CAPACITY = 0x1000000
CACHE_LINE = 64


class Arena:
    def __init__(self, job):
        counts = cpu.counts(job)
        self.image = bytearray(8 * (len(counts) + 6 + MAX_LISTS))
        self.storages = {}  # by their address in this process: (bytes, offset in the image)
        pointers = [
            self.add_array(job.slices.rows),
            self.add_array(job.table and job.table.rows),
            self.add_tensor(job.input),
            self.add_tensor(job.output),
            *(self.add_entries(each) for each in cpu.narrow(job)),
            *(self.add_list(each) for each in job.lists),
        ]
        fields = np.array([*counts, *pointers], np.uint64).tobytes()
        self.image[: len(fields)] = fields
        assert len(self.image) <= CAPACITY, "the job is too large for the emulated machine"

    def append(self, array):
        """Copies an array to the same place in a cache line, and returns its offset."""
        self.image += bytes((array.ctypes.data - len(self.image)) % CACHE_LINE)
        self.image += array.tobytes()
        return len(self.image) - array.nbytes

    def add_array(self, array):
        return 0 if array is None else ADDRESS + self.append(array)

    def add_tensor(self, tensor):
        """Takes the whole storage, so that a stray write lands in the tensor's guard."""
        if tensor is None or not tensor.numel():
            return 0
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        if start not in self.storages:
            memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self.storages[start] = memory, self.append(memory)
        _, offset = self.storages[start]
        return ADDRESS + offset + tensor.data_ptr() - start

    def add_list(self, each):
        return self.add_array(np.array([self.add_tensor(t) for t in each.tensors], np.uint64))

    def add_entries(self, each):
        if each is None:
            return 0
        entries = each.entries.copy()
        entries[:, 0] = [self.add_tensor(t) for t in each.tensors]
        return self.add_array(entries)

    def copy_back(self, image):
        for memory, offset in self.storages.values():
            memory[:] = np.frombuffer(image, np.uint8, len(memory), offset)


class EmulatedKernels(cpu.CpuKernels):
    """A machine's ``run`` takes an image, and returns it as the job left it."""

    def __init__(self, machine, instruction_set):
        machine.build(instruction_set)
        self.name = instruction_set
        self.machine = machine

    def execute(self, job):
        arena = Arena(job)
        arena.copy_back(self.machine.run(arena.image))
