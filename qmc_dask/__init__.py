"""Matrix completion for ratings, survey answers, votes and quantized readings, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `qmc-dask --help` never waits for Numba or Dask.
_HOMES = {
    "errors": ["FitError", "InputError", "QMCError", "StorageError"],
    "fitting": ["fit"],
    "ingestion": ["ingest"],
    "jobs": ["cancel", "status", "submit"],
    "likelihoods": ["Gaussian", "Logit", "Probit"],
    "model": ["Model", "load"],
    "observations": ["Observations"],
    "readers": ["Options"],
    "report": ["write_report"],
    "solvers.barrier": ["LogBarrier"],
    "solvers.checkpoints": ["Checkpoint"],
    "solvers.gibbs": ["Gibbs"],
    "solvers.projected": ["ProjectedGradient"],
    "solvers.rtrmc": ["RTRMC"],
    "solvers.variational": ["Variational"],
    "completion": ["complete"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from .completion import complete as complete
    from .errors import FitError as FitError
    from .errors import InputError as InputError
    from .errors import QMCError as QMCError
    from .errors import StorageError as StorageError
    from .fitting import fit as fit
    from .ingestion import ingest as ingest
    from .jobs import cancel as cancel
    from .jobs import status as status
    from .jobs import submit as submit
    from .likelihoods import Gaussian as Gaussian
    from .likelihoods import Logit as Logit
    from .likelihoods import Probit as Probit
    from .model import Model as Model
    from .model import load as load
    from .observations import Observations as Observations
    from .readers import Options as Options
    from .report import write_report as write_report
    from .solvers.barrier import LogBarrier as LogBarrier
    from .solvers.checkpoints import Checkpoint as Checkpoint
    from .solvers.gibbs import Gibbs as Gibbs
    from .solvers.projected import ProjectedGradient as ProjectedGradient
    from .solvers.rtrmc import RTRMC as RTRMC
    from .solvers.variational import Variational as Variational


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    if name in ("sklearn", "synthetic", "theory"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
