"""The little of CUDA's driver API that loading and launching kernels takes."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from compressed_optim.kernels import nvrtc
from compressed_optim.kernels.nvrtc import CudaError

LIBRARY = "libcuda.so.1"

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_PROTOTYPES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p],
}


class Module:
    """The kernels, compiled for one GPU and loaded into its primary context, which is torch's.

    Each call pushes that context and pops it again. So any thread can launch, whichever device is
    current in it, and even if it has not used CUDA yet.
    """

    def __init__(self, ordinal: int) -> None:
        try:
            self._driver = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise CudaError(f"NVIDIA's driver could not be loaded: {error}.") from error
        for name, arguments in _PROTOTYPES.items():
            getattr(self._driver, name).argtypes = arguments
        device, major, minor = c_int(), c_int(), c_int()
        self._context, self._module = c_void_p(), c_void_p()
        self._functions: dict[str, c_void_p] = {}
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._load(10 * major.value + minor.value)

    def launch(self, name: str, blocks: int, threads: int, stream: int, argument: bytes) -> None:
        """Queue a kernel that takes one structure. The driver copies that before it returns."""
        function = self._functions.get(name) or self._find(name)
        arguments = byref(c_char_p(argument))
        shape = blocks, 1, 1, threads, 1, 1
        self._call_in_context("cuLaunchKernel", function, *shape, 0, stream, arguments, None)

    def _load(self, architecture: int) -> None:
        """One NVRTC can be too new for the GPU or for the driver, where another will do."""
        problems = []
        for compiler in nvrtc.compilers():
            try:
                image = compiler.image_for(architecture)
                return self._call_in_context("cuModuleLoadData", byref(self._module), image)
            except CudaError as error:
                problems.append(str(error))
        problem = "; ".join(problems) or "NVRTC, which compiles them, was not found"
        raise CudaError(f"{problem}. {nvrtc.install_advice()}")

    def _find(self, name: str) -> c_void_p:
        function = c_void_p()
        self._call_in_context("cuModuleGetFunction", byref(function), self._module, name.encode())
        self._functions[name] = function
        return function

    def _call_in_context(self, function: str, *arguments: object) -> None:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call(function, *arguments)
        finally:
            # Unchecked: it fails only if the context is broken, which the call has reported.
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            reason = c_char_p()
            self._driver.cuGetErrorString(status, byref(reason))
            raise CudaError(f"{function} failed: {(reason.value or b'').decode()} (error {status})")


# Compiles once per process and architecture, and loads once per device.
load = functools.cache(Module)
