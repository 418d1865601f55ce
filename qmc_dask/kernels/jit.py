"""All compilation policy: flags, and a disk cache that is neither stale nor written by two processes."""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from filelock import FileLock
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

# Without Numba's runtime there is no reference counting, which would dominate on short rows.
FLAGS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> Path | None:
    """A folder named after every kernel's source, because Numba overlooks edits to a callee's file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("qmc_dask")
    folder = Path(root, hashlib.sha256(sources).hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


_FOLDER = _cache_folder()
_SETTINGS_LOCK = threading.Lock()  # A worker's threads may import two modules of kernels at once.


class _ForLinking(JITCodeLibrary):
    """A helper's code, which is optimised and turned into machine code only as a part of each kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _ForLinking(self.state.targetctx.codegen(), function.__name__)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_no_executable)
        return super().compile_extra(function)


def _no_executable(*_: Any) -> Callable[[], Any]:
    """Numba files each compiled function under its entry point, which must be a built-in of its own."""
    return [].copy


HELPER_FLAGS: dict[str, Any] = FLAGS | {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small helper into each kernel that calls it."""
    return cast(Function, numba.njit(forceinline=True, **HELPER_FLAGS)(function))


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a larger helper that only kernels call."""
    return cast(Function, numba.njit(**HELPER_FLAGS)(function))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and keep the result on disk."""
    dispatcher: Any = numba.njit(nogil=True, **FLAGS)(function)
    if _FOLDER is not None:
        _cache(dispatcher, _FOLDER)
    return cast(Function, dispatcher)


def _cache(dispatcher: Any, folder: Path) -> None:
    """Numba has no public hook for this. So pyproject.toml bounds its version, and tests check the effect."""
    settings: Any = numba.config
    with _SETTINGS_LOCK:
        usual, settings.CACHE_DIR = settings.CACHE_DIR, str(folder)
        dispatcher.enable_caching()
        settings.CACHE_DIR = usual
    # Before it loads anything, Numba imports its whole library, which code with no runtime never calls.
    dispatcher._cache.load_overload = dispatcher._cache._load_overload
    compile_unguarded = dispatcher.compile

    def compile_in_turn(signature: Any) -> Any:
        with global_compiler_lock, FileLock(folder / f"{dispatcher.__name__}.lock"):
            return compile_unguarded(signature)

    dispatcher.compile = compile_in_turn
