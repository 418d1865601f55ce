"""When a fit saves its progress, and so what it can go back to.

On a cluster a fit goes on from what it has just saved. So Dask replays nothing older, the scheduler forgets it, and
the blocks can move to other workers. A fit with no checkpoint of its own saves into a temporary folder for that.
"""

import math
import tempfile
import time
import warnings

from qmc_dask.store.credentials import redact

from . import checkpoints
from .base import LINEAGE, Solver
from .checkpoints import Checkpoint, Identity, Progress
from .problem import Problem


class Anchors:
    def __init__(self, checkpoint: Checkpoint | None, solver: Solver, identity: Identity, is_cluster: bool) -> None:
        self.checkpoint, self.solver, self.identity, self.is_cluster = checkpoint, solver, identity, is_cluster
        self.latest = checkpoint.open() if checkpoint else None
        if self.latest:
            identity.check(self.latest, solver)
        self._every = checkpoint.every if checkpoint else math.inf
        # A cluster can vanish with the whole state and no warning, so there the first iteration is saved.
        self._due = 0.0 if checkpoint and is_cluster else time.monotonic() + self._every
        self._rested, self._tried_at = 0.0, self.iteration
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def iteration(self) -> int:
        return len(self.latest.meta["history"]) if self.latest else 0

    def is_due(self, iteration: int, workers_changed: bool) -> bool:
        is_wanted = workers_changed or (self.is_cluster and iteration >= self._tried_at + LINEAGE)
        return time.monotonic() >= (min(self._due, self._rested) if is_wanted else self._due)

    def save(self, problem: Problem, progress: Progress) -> bool:
        """Whether it could be saved. A full disk is no reason to throw the fit away."""
        started, self._tried_at = time.monotonic(), len(progress.history)
        try:
            if self.checkpoint:
                path, identity = self.checkpoint.path, self.identity
            else:
                self._folder = self._folder or tempfile.TemporaryDirectory(
                    prefix="qmc-dask-", ignore_cleanup_errors=True
                )
                path, identity = f"{self._folder.name}/checkpoint.zarr", None
            self.latest = checkpoints.save(path, self.solver, problem, progress, identity)
        except OSError as error:
            warnings.warn(f"The checkpoint could not be saved: {redact(str(error))}", stacklevel=1)
            return False
        finally:  # However slow the storage, saving takes at most a fifth of the time, or a third for a cluster's sake.
            now = time.monotonic()
            self._due = now + (max(self._every, 4 * (now - started)) if self._every else 0)
            self._rested = now + 2 * (now - started)
        return True

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
