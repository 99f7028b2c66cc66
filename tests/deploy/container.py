"""A package called through its C interface, as libtorch calls it. ctypes lets go of the GIL, so calls overlap."""

import ctypes
import threading
import time
import zipfile
from ctypes import byref, c_size_t, c_void_p, py_object

import torch

_address_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_void_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_of = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Container:
    """Takes and gives flat lists of tensors."""

    def __init__(self, package, runners):
        with zipfile.ZipFile(package) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith(".so"))
            self.library = ctypes.CDLL(archive.extract(name, f"{package}.{runners}"))
        self.handle, self.outputs = c_void_p(), c_size_t()
        self._call("CreateWithDevice", byref(self.handle), c_size_t(runners), b"cpu", None)
        self._call("GetNumOutputs", self.handle, byref(self.outputs))

    def _call(self, name, *args):
        if getattr(self.library, f"AOTInductorModelContainer{name}")(*args):
            raise RuntimeError(f"{name} failed")

    def __call__(self, tensors):
        given = [_address_in(each, None) for each in torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)]
        inputs, outputs = (c_void_p * len(given))(*given), (c_void_p * self.outputs.value)()
        self._call("Run", self.handle, inputs, c_size_t(len(given)), outputs, self.outputs, None, None)
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([_capsule_of(p, None, None) for p in outputs])


def in_threads(count, work, seconds=600):
    """Starts ``work(index)`` in each at once. Raises what any raised, and leaves one that hangs behind."""
    errors, barrier = [], threading.Barrier(count)

    def run(index):
        barrier.wait()
        try:
            work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[index], daemon=True) for index in range(count)]
    for thread in threads:
        thread.start()
    end = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(end - time.monotonic(), 0))
    assert not any(thread.is_alive() for thread in threads), "a thread hangs"
    if errors:
        raise errors[0]
