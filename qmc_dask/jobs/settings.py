"""A job's options as JSON, so that its folder holds no pickle."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion import listing
from qmc_dask.ingestion.options import KEYWORDS, Options
from qmc_dask.likelihoods import choice as likelihoods
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.solvers import choice
from qmc_dask.solvers.base import Solver
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import has_credentials
from qmc_dask.store.locations import Location, is_location

FEATURES = ("row_features", "column_features")
FITTING = {*FEATURES, "rank", "solver", "likelihood", "max_iter", "tol", "seed", "validation", "init", "memory_limit"}


def place(location: Any, what: str) -> str:
    """A location that means the same on the cluster, and is safe to write down."""
    if stored := getattr(location, "stored", None):
        location = stored.url
    if not is_location(location):
        raise InputError(f"A job outlives this process, so its {what} must be a path or URL. Save it first.")
    if has_credentials(url := locations.locate(location)):
        raise InputError(
            f"The URL of the {what} carries credentials, which a job would write down. "
            "Give them to the workers through their environment."
        )
    return url


def describe(data: Any, model: Location, options: dict[str, Any]) -> dict[str, Any]:
    """What makes two submissions the same job."""
    sources = [place(source, "data") for source in (data if isinstance(data, list) else [data])]
    encoded = json.loads(json.dumps(encode(options)))
    others = [encoded[name] for name in ("validation", *FEATURES) if isinstance(encoded.get(name), str)]
    return {
        "data": sources,
        "model": place(model, "model"),
        "options": encoded,
        "files": _digest(key for url in sources if not groups.is_stored(url) for key in _keys(url)),
        "contents": _digest(key for url in [*filter(groups.is_stored, sources), *others] for key in _keys(url)),
    }


def _keys(url: str) -> list[str]:
    """What changes when an input does."""
    if groups.is_stored(url):
        stored = groups.Stored.open(url, "store")
        return [json.dumps([stored.entries, stored.meta["levels"]], sort_keys=True)]
    return [file.system.ukey(file.path) for file in listing.expand(url)]


def _digest(keys: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(keys).encode()).hexdigest()


def encode(options: dict[str, Any]) -> dict[str, Any]:
    if foreign := set(options) - KEYWORDS - FITTING:
        raise InputError(f"A job takes no option {', '.join(sorted(foreign))}.")
    choice.named(options.get("solver", "auto"))
    Options(**{name: options[name] for name in KEYWORDS & set(options)})

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, Solver | Likelihood):
            return {"name": value.name} | asdict(value)
        if name in ("init", "validation", *FEATURES) and not isinstance(value, float):
            return place(value, name)
        if name == "types" and isinstance(value, Mapping):
            return {str(column): plain("levels", kind) for column, kind in value.items()}
        if name in ("levels", "missing"):
            return [str(item) for item in np.atleast_1d(value)] if not isinstance(value, str) else value
        return value.item() if isinstance(value, np.generic) else value

    return {name: plain(name, value) for name, value in options.items() if value is not None}


def decode(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `ingest`, and those of `fit`."""
    fitting = {name: value for name, value in options.items() if name in FITTING}
    if isinstance(solver := fitting.get("solver"), dict):
        fitting["solver"] = choice.named(solver["name"], **_parameters(solver))
    if isinstance(given := fitting.get("likelihood"), dict):
        fitting["likelihood"] = likelihoods.named(given["name"], **_parameters(given))
    return {name: value for name, value in options.items() if name in KEYWORDS}, fitting


def _parameters(encoded: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in encoded.items() if key != "name"}
