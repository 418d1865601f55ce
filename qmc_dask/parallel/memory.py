"""How much memory there is for a fit, and giving back what is no longer used."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
lazy import psutil

LARGE = 2**26  # Bytes of an array that is worth making room for.
CACHE_LINE = 64
NANNYS_THRESHOLD = "65536"
PROCESS = 250e6  # Bytes that a worker takes with our libraries and kernels alone.
UNSPILLED = 0.7  # The share of its limit past which a Dask worker spills to disk. It pauses at 0.8.
MOST_SPILLED = 2  # Times the workers' limits. With more than that, a fit would do little but wait for their disks.


class Room(NamedTuple):
    free: float  # Bytes.
    with_spilling: float
    description: str


def available(root: Path = Path("/")) -> int:
    """Bytes that this process may still take, within any limit that a container, systemd or Slurm has set."""
    return max(0, min(psutil.virtual_memory().available, *_left_in_cgroups(root), *_left_by_slurm(), 2**62))


def of_workers(workers: dict[str, Any], driver: str | None, for_driver: float) -> Room:
    """Work is shared by threads, so the worker with the least for each sets the room. One may hold the driver."""
    limits = {address: worker["memory_limit"] or math.inf for address, worker in workers.items()}

    def per_thread(address: str) -> float:
        usable = max(UNSPILLED * limits[address] - PROCESS, 0.1 * limits[address])
        return max(usable - (for_driver if address == driver else 0), 0) / workers[address]["nthreads"]

    tightest = min(workers, key=per_thread)
    free = per_thread(tightest) * sum(worker["nthreads"] for worker in workers.values())
    text = f"the workers can use {free / 1e6:,.0f} MB ({tightest} has a limit of {limits[tightest] / 1e6:,.0f} MB"
    text += f", and needs {for_driver / 1e6:,.0f} MB for the driver)" if tightest == driver else ")"
    return Room(free, MOST_SPILLED * sum(limits.values()) if free else 0, text)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """In ours and each one above it. Dask and psutil read only the root's limit, and leave out what is in use."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                mount, files = "", ("memory.max", "memory.current", "inactive_file")
            elif "memory" in controllers.split(","):
                mount, files = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
            else:
                continue
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # A container hides the upper ones, and "max" is no limit.
                    yield _left_in(root / "sys/fs/cgroup" / mount / group, *files)


def _left_in(group: Path, limit: str, usage: str, reclaimable: str) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int((group / limit).read_text()) - int((group / usage).read_text()) + int(counts.get(reclaimable, 0))


def _left_by_slurm() -> Iterator[int]:
    """A site may enforce a job's memory without cgroups. Zero stands for the whole node."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    if mebibytes := number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"):
        yield mebibytes * 2**20 - psutil.Process().memory_info().rss


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a cache line, as kernels like them. Importing the kernels' own function would give the scheduler Numba."""
    size = math.prod(shape) * dtype.itemsize
    room = np.zeros(size + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def release() -> None:
    """Give freed memory back to the system.

    glibc keeps the room of freed blocks for other small arrays, in holes that the next state's do not always
    fit, and it maps large arrays elsewhere. So an earlier state, though long gone, would count towards the peak.
    """
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def tune_allocator() -> None:
    """Once, in a worker: arrays of up to 4 MB reuse freed memory, and larger ones give theirs back at once.

    Under Dask's nanny every array over 128 kB is mapped anew, and faulting those in takes a third of an iteration.
    Without one, glibc keeps the room of arrays of up to 32 MB, which adds a tenth to the peak.
    """
    trim_threshold, mmap_threshold = -1, -3  # As glibc numbers them.
    is_chosen = os.environ.get("MALLOC_TRIM_THRESHOLD_", NANNYS_THRESHOLD) != NANNYS_THRESHOLD
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**22)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**24)


def make_room(size: int) -> None:
    """Call this before joining blocks into an array of `size` bytes."""
    if size > LARGE:
        release()
