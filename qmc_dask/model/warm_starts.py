"""An earlier model as the start of a fit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.data import ids
from qmc_dask.data.index import Index
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.errors import InputError
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.solvers.problem import WarmStart
from qmc_dask.store.locations import is_location
from qmc_dask.store.manifests import Entry

from .matrix import CompletedMatrix
from .model import Model, load


def earlier_matrix(init: Any) -> CompletedMatrix | None:
    if init is None:
        return None
    if isinstance(init, Model):
        init.matrix.check_has_values("init")
        return init.matrix
    if not is_location(init):
        raise InputError(f"init must be a model or its path, not {type(init).__name__}.")
    return earlier_matrix(load(init))


def _check_nothing_is_forgotten(earlier: CompletedMatrix, data: Observations, found: tuple[Any, Any]) -> None:
    """`found` holds the place in `earlier` of each of the data's rows, and of each of its columns."""
    losses = []
    for name, axis, present in (("rows", earlier.rows, found[0]), ("columns", earlier.columns, found[1])):
        observed = np.flatnonzero(axis.whole.counts[:-1])
        if len(absent := np.setdiff1d(observed, present)):
            losses.append(f"{len(absent):,} of its {len(observed):,} {name} (such as {axis.tall_ids[absent[0]]})")
    if 2 * len(data) < (fitted := int(np.sum(earlier.rows.whole.counts))):
        losses.append(f"most of its {fitted:,} observations")
    if losses:
        raise InputError(
            f"The model given as init is only a starting point, and this data lacks {' and '.join(losses)}. Give all "
            "the data, old and new. For a model of this data alone, give --forget (forget=True in Python)."
        )


def warm_start(earlier: CompletedMatrix | None, data: Observations, forget: bool) -> WarmStart | None:
    if earlier is None:
        return None
    found = earlier.rows.find(ids.from_array(data.row_ids)), earlier.columns.find(ids.from_array(data.column_ids))
    if not forget:
        _check_nothing_is_forgotten(earlier, data, found)
    if max(found[0].max(), found[1].max()) < 0:
        raise InputError("The model given as init shares no id with the data.")
    factors = earlier.factors.transposed() if data.labels.transposed else earlier.factors
    return WarmStart(factors, *data.labels.orient(*found))


def for_recoding(
    start: WarmStart, likelihood: Likelihood, recoding: Recoding, survey: Callable[[], Survey]
) -> WarmStart | None:
    """Or None. Scores on another scale would mislead the fit, and so would those of a model that believed outliers."""
    earlier = start.factors.recoding
    if earlier.margins and recoding.margins:
        places = Index(np.array(earlier.margins.facet_names, object))
        return start._replace(columns=places.find(pa.array(recoding.margins.facet_names)))
    if earlier.margins or recoding.margins:
        return None
    if not likelihood.is_only_bayesian:
        return start
    if (earlier.is_relative, earlier.bins is None) != (recoding.is_relative, recoding.bins is None):
        return None
    is_robust = recoding.is_relative or recoding.bins is not None or start.factors.link.freedom < math.inf
    return start if is_robust or survey().is_tame else None


def checksum(start: WarmStart | None) -> int | None:
    """By which a checkpoint knows the model that its fit started from."""
    return None if start is None else Entry.of(np.asarray(start.factors.columns.means)).crc32
