"""A dense .npy; or an .npz with SciPy's or pydata's sparse arrays, or with one dense matrix."""

import io
import zipfile
import zlib
from importlib import import_module
from typing import Any

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.files import File
from qmc_dask.ingestion.pieces import Source

from . import matrices


def recognises(candidate: Candidate) -> bool:
    return candidate.file.suffix in (".npy", ".npz")


def source(candidate: Candidate) -> Source:
    try:
        matrix = _load(candidate.file)
        read = matrices.array if isinstance(matrix, np.ndarray) else matrices.sparse
        return read(matrix, candidate.options, candidate.tasks)
    except InputError:
        raise
    except (ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"It cannot be read as a NumPy file: {error}") from error


def _load(file: File) -> Any:
    if file.suffix == ".npy" and file.seekable and "file" in file.system.protocol:
        return np.load(file.path, mmap_mode="r")
    content = io.BytesIO(file.read_all())
    loaded = np.load(content)
    if isinstance(loaded, np.ndarray):
        return loaded
    if len(loaded.files) == 1:
        return loaded[loaded.files[0]]
    if "shape" not in loaded:
        raise InputError(f"It holds the arrays {', '.join(loaded.files)}, and not one matrix.")
    matrices.checked_shape(tuple(loaded["shape"]))
    content.seek(0)
    matrix = import_module("scipy.sparse" if "format" in loaded else "sparse").load_npz(content)
    if hasattr(matrix, "check_format"):  # SciPy's own routines trust the indices.
        matrix.check_format(full_check=True)
    return matrix
