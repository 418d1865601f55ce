"""How long to wait for workers and storage, and how often to start again."""

import time
from collections.abc import Callable

import dask

from qmc_dask.display import say
from qmc_dask.errors import FitError, StorageError, StorageOutage, WorkLost

LONGER = "To wait longer, set DASK_QMC_DASK__WORKER_TIMEOUT."
MOST_LOSSES = 8  # In a row, with nothing gained between them. Then the work itself is likely to be the cause.
LEAST_TRIES = 3  # During an outage, even if the work before each takes longer than all patience.
PAUSE = 1.0  # Seconds between tries during an outage.


def patience() -> float:
    """The seconds for which missing or silent workers, and storage, are waited for."""
    return float(dask.config.get("qmc-dask.worker-timeout", 120))


class Setbacks:
    """Those since the last progress."""

    def __init__(self, tell: Callable[[str], None] | None = None) -> None:
        self.tell = tell
        self.clear()

    def clear(self) -> None:
        self.losses = self.outages = 0
        self.outage_began: float | None = None

    def outlast[R](self, attempt: Callable[[], R]) -> R:
        """Call it until it returns, or patience runs out."""
        while True:
            try:
                return attempt()
            except (WorkLost, StorageOutage) as error:
                self.bear(error)

    def bear(self, error: WorkLost | StorageOutage) -> None:
        """Return when it is worth trying again."""
        if isinstance(error, WorkLost):
            self.losses += 1
            if self.losses > MOST_LOSSES:
                raise FitError(
                    f"{error} That happened {self.losses} times in a row. The usual cause is memory."
                ) from None
            say(f"{error} Doing the lost work again.", True)
            return
        if self.outage_began is None:
            self.outage_began = time.monotonic()
            say(f"{error}. Trying again for up to {patience():g} s.", True)
        self.outages += 1
        if self.outages > LEAST_TRIES and time.monotonic() > self.outage_began + patience():
            raise StorageError(f"{error} (for {patience():g} s). {LONGER}") from None
        if self.tell:
            self.tell(str(error))
        time.sleep(PAUSE)
