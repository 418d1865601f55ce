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


def release() -> None:
    """Give freed memory back to the system.

    glibc keeps the room of freed blocks for other small arrays, in holes that the next state's do not always
    fit, and it maps large arrays elsewhere. So an earlier state, though long gone, would count towards the peak.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room(size: int) -> None:
    """Call this before joining blocks into an array of `size` bytes."""
    if size > LARGE:
        release()
