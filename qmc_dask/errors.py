"""The errors that users can put right, and the limits past which input is refused."""

MAX_LEVELS = 255
MAX_RANK = 1000
MAX_DIMENSION = 100_000_000
MAX_LINE_BYTES = 16 * 2**20


class QMCError(Exception):
    """A failure whose message is all that the user needs: the command line prints no traceback."""


class InputError(QMCError, ValueError):
    """The data or the options cannot be used as given."""


class StorageError(QMCError, OSError):
    """A store, model or checkpoint is absent, damaged, too new, or in the way."""


class FitError(QMCError, RuntimeError):
    """A fit cannot start or cannot go on."""


class StorageOutage(StorageError):
    """Storage does not answer, which may pass."""


class WorkLost(FitError):
    """Workers have gone with results that Dask cannot compute again. The work must go back to what was saved."""


class SchedulerLost(FitError):
    """The cluster's scheduler has gone."""
