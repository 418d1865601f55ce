"""A text file's encoding, as chardet detects it."""

import warnings

import numpy as np
lazy import chardet

from qmc_dask.errors import InputError

SAMPLE_BYTES = 2**16
WESTERN = "Windows-1252"  # As chardet spells it.
# A few accented ids fit many code pages, and the first of those is the wrong one for a third of Western files.
# So another must be clearly likelier than chardet's own default: by this factor, and above this confidence.
LEAD, LEAST_CONFIDENCE = 3, 0.005


def detect(block: bytes, name: str) -> str:
    """The encoding of a block from the file `name`. A choice that could be wrong comes with a warning."""
    sample = block if block.isascii() or b"\0" in block else _lines_beyond_ascii(block)
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(sample, ignore_threshold=True, encoding_era=era, prefer_superset=not block.isascii())
    best, confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    if best is None:
        raise InputError(f"{name} is not text, nor a Parquet, Excel, .npy or .npz file by its name.")
    if best.lower().startswith(("ascii", "utf")):
        return best
    western = next((guess["confidence"] for guess in guesses if guess["encoding"] == WESTERN), None)
    chosen = best if western is None or confidence > max(LEAD * western, LEAST_CONFIDENCE) else WESTERN
    text = sample.decode(chosen, errors="replace")
    if chosen != WESTERN or text != sample.decode(best, errors="replace"):
        example = text.splitlines()[0][:80]
        warnings.warn(
            f"{name} is read as {chosen}, giving {example!r}. If that is wrong, give --encoding.", stacklevel=1
        )
    return chosen


def _lines_beyond_ascii(block: bytes) -> bytes:
    """Only they tell encodings apart, and they would be lost among the numbers."""
    first = int(np.argmax(np.frombuffer(block, np.uint8) > 127))
    start = max(block.rfind(b"\n", 0, first) + 1, first - 1024)
    return b"".join(line for line in block[start : start + SAMPLE_BYTES].splitlines(True) if not line.isascii())
