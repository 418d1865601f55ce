"""A model's errors on held-out data of any size."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from qmc_dask.ingestion import readers
from qmc_dask.ingestion.checks.strays import Spectrum, check_strays
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.values import Triples
from qmc_dask.parallel.blocks import add
from qmc_dask.parallel.runners import Runner, serial_blas

from .scores import Errors

if TYPE_CHECKING:
    from .model import Model


def errors(model: "Model", data: Any, options: dict[str, Any]) -> Errors:
    """Levels catch a code for no answer. A Gaussian model has none, so its raw data is checked as by `ingest`."""
    reading = model.reading(**options)
    if len(reading.declared) or readers.is_stored(data) or options.get("as_is"):
        pieces = readers.stream(data, reading, Runner(), partial(_errors_of, model))
    else:
        pieces = _checked_for_strays(model, data, reading)
    with serial_blas():
        return reduce(add, pieces, Errors())


def _checked_for_strays(model: "Model", data: Any, reading: Options) -> Iterator[Errors]:
    def measure(triples: Triples) -> tuple[Errors, Spectrum]:
        return _errors_of(model, triples), Spectrum.of(triples)

    spectra = []
    for piece, spectrum in readers.stream(data, reading, Runner(), measure):
        spectra.append(spectrum)
        yield piece
    if spectra:
        check_strays(Spectrum.merge(spectra), reading)


def _errors_of(model: "Model", triples: Triples) -> Errors:
    factors, i, j, known = model.locate(triples.rows, triples.columns)
    found = Errors.between(factors, i, j, model.numbers, model.observed(triples.values), triples.weights)
    return found._replace(n_unknown=len(known) - int(np.count_nonzero(known)))
