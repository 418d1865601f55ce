"""How much memory this process may still take, and giving back what it no longer uses."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

LARGE = 2**26  # Bytes of an array that is worth making room for.


def available() -> int:
    """Bytes that are free on this machine, within any limit on its container."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(free)


def make_room(size: int) -> None:
    """Call this before joining blocks into an array of `size` bytes.

    glibc keeps the memory of freed blocks for other small arrays, and maps a large one beside it. So an
    earlier state, though long gone, would count towards the peak.
    """
    if size > LARGE and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
