"""CRC-32 checksums that add up, so that tasks can each write a part of one array."""

import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

POLYNOMIAL = 0xEDB88320
ONE = 1 << 31  # A checksum is a polynomial over two elements, whose lowest power is in the highest bit.


@dataclass(frozen=True)
class Checksum:
    crc32: int = 0
    size: int = 0  # In bytes.

    @classmethod
    def of(cls, lines: np.ndarray, start: int = 0) -> Checksum:
        """Of an array's lines from `start` on. Text counts as its strings joined by NUL, in UTF-8."""
        if lines.dtype.kind in "OTU":
            content = memoryview("\0".join([""] * (start > 0) + lines.tolist()).encode())
        else:
            content = np.ascontiguousarray(lines).data
        return cls(zlib.crc32(content), content.nbytes)

    def __add__(self, later: Checksum) -> Checksum:
        """Of both runs of bytes in turn. Each later bit multiplies the earlier checksum by x."""
        shifted, bits = self.crc32, 8 * later.size
        for k in range(bits.bit_length() if shifted else 0):
            if bits >> k & 1:
                shifted = _product(shifted, _x_squared(k))
        return Checksum(shifted ^ later.crc32, self.size + later.size)


@cache
def _x_squared(times: int) -> int:
    return _product(_x_squared(times - 1), _x_squared(times - 1)) if times else ONE >> 1


def _product(a: int, b: int) -> int:
    """Modulo the polynomial."""
    product = 0
    for power in range(32):
        if a & (ONE >> power):
            product ^= b
        b = (b >> 1) ^ POLYNOMIAL if b & 1 else b >> 1
    return product
