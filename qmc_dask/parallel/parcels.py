"""What travels between the processes of a cluster: parcels, and the tasks that open them."""

import asyncio
import math
import pickle
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import cloudpickle
import numpy as np
from threadpoolctl import ThreadpoolController

from . import memory

BRIEF = 0.02  # Seconds.
APART = 4096  # Bytes from which an array travels beside the pickle, and is not copied into it.


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread, since tasks supply the threads."""
    return _blas().limit(limits=1)


class Parcel:
    """Any value, which Dask can size correctly and which the scheduler passes on unopened.

    Arrays come off the wire at any address. A parcel aligns them again, for the kernels' speed, and because NumPy
    multiplies unaligned ones another way, which rounds otherwise.
    """

    def __init__(self, value: Any, packed: tuple[bytes, list[np.ndarray]] | None = None) -> None:
        self._value, self._packed = value, packed

    @classmethod
    def sealed(cls, value: Any) -> Parcel:
        """Packed once, however often it is sent."""
        return cls(None, _pack(value))

    def open(self) -> Any:
        if packed := self._packed:
            head, buffers = packed
            self._value, self._packed = pickle.loads(head, buffers=map(_aligned_copy, buffers)), None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (None, self._packed or _pack(self._value))

    def __sizeof__(self) -> int:
        head, buffers = self._packed or _pack(self._value)
        return len(head) + sum(map(len, buffers))


def perform(call: Parcel, *inputs: Any) -> Parcel:
    """Every task on a cluster."""
    serial_blas()  # Left in force: an exported OPENBLAS_NUM_THREADS overrides the nanny's own limit.
    memory.tune_allocator()
    function, constants = call.open()
    return Parcel(function([x.open() if isinstance(x, Parcel) else x for x in inputs], *constants))


class Performer:
    """A long-lived task, or actor, that performs calls on results which its worker holds."""

    seconds = math.inf  # That the last call took.

    async def perform(self, call: Parcel, common: Parcel, keys: Sequence[str]) -> Parcel:
        """A brief call is spared the trip to a thread. A long one would hold up the worker's heartbeat."""
        from distributed import get_worker

        run, began = partial(perform, call, common, *(get_worker().data[key] for key in keys)), time.monotonic()
        result = run() if self.seconds < BRIEF else await asyncio.to_thread(run)
        self.seconds = time.monotonic() - began
        return result


def pass_on(parcel: Parcel) -> Parcel:
    return parcel


def _pack(value: Any) -> tuple[bytes, list[np.ndarray]]:
    buffers = []

    def goes_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < APART:
            return True
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    return cloudpickle.dumps(value, 5, goes_inside), buffers


def _aligned_copy(buffer: np.ndarray) -> np.ndarray:
    copy = memory.aligned_zeros(buffer.shape, buffer.dtype)
    copy[:] = buffer
    return copy
