"""The fitted model, the same for every solver. It needs no cluster and no training data."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.ids import Coded, Index
from qmc_dask.data.observations import level_numbers
from qmc_dask.display import Summarised
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options, folded
from qmc_dask.ingestion.values import check_lengths, join, nearest_level
from qmc_dask.kernels import assembly
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.ordinal import BY_KIND, Likelihood
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers import schema
from qmc_dask.store import groups
from qmc_dask.store.locations import Location

from . import evaluate as evaluating
from . import fold_in as folding
from . import predict as predicting
from . import recommend as recommending
from . import scores as metrics
from .axes import Axis
from .ranking import Folded, Seen
from .scores import Forecast

if TYPE_CHECKING:
    import pandas as pd

SUPPORTED = 0.02  # The share of a dimension's variance that the data must have pinned down.
BATCH = 2**18  # Pairs at a time, so that intermediate arrays stay small.


@dataclass(frozen=True, eq=False, repr=False)
class Model(Summarised):
    """A completed matrix. `qmc_dask.fit` and `qmc_dask.load` make one.

    Methods that take `rows` and `columns` take the user's ids, pair by pair; a single id is paired with
    every id of the other argument. An unknown id gets the prior's prediction.

    Attributes
    ----------
    levels
        The values that an entry can take, or None under a Gaussian likelihood.
    history
        One dictionary for each iteration, up to the one that gave this model.
    converged, stop_reason
        Whether the solver finished, and why it stopped.
    settings
        The solver, rank, likelihood and seed, whether given or chosen.
    """

    rows: Axis
    columns: Axis
    base: Factors  # In the user's orientation, before any folding in.
    levels: Array | None
    history: list[dict[str, Any]]
    converged: bool
    stop_reason: str
    settings: dict[str, Any]
    seen: tuple[Seen | Folded, ...] = ()  # The data fitted, and any folded in. They are never saved.
    knows_training: bool = False

    @property
    def row_ids(self) -> Array:
        return self.rows.ids

    @property
    def column_ids(self) -> Array:
        return self.columns.ids

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def rank(self) -> int:
        return self.base.rank

    @property
    def solver(self) -> str:
        return str(self.settings["solver"])

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood with what was learned filled in."""
        return BY_KIND[self.base.link.kind].fitted(self.base.link)

    @property
    def thresholds(self) -> Array | None:
        """(K − 1,) on the scale of `latent`."""
        return None if self.levels is None else self.base.link.thresholds * self.base.link.unit

    @property
    def factors(self) -> Factors:
        return self.base._replace(rows=self.rows.whole, columns=self.columns.whole)

    @cached_property
    def row_factors(self) -> Array:
        """(rows, width), such that `latent` equals ``row_factors @ column_factors.T``. Biases are among the columns."""
        link, means = self.base.link, self.rows.whole.means[:-1, : self.base.used]
        shift = link.centre + link.unit * self.base.offset
        if link.unit == 1 and not shift:
            return means
        scaled = means.astype(float) * link.unit
        if not self.base.is_bayesian:
            return _frozen(np.column_stack([scaled, np.full(len(means), shift)]) if shift else scaled)
        scaled[:, self.base.columns.precision.diagonal() == 0] += shift
        return _frozen(scaled)

    @cached_property
    def column_factors(self) -> Array:
        """(columns, width)."""
        link, means = self.base.link, self.columns.whole.means[:-1, : self.base.used]
        offset = not self.base.is_bayesian and link.centre + link.unit * self.base.offset
        return _frozen(np.column_stack([means, np.ones(len(means))])) if offset else means

    @cached_property
    def spectrum(self) -> Array:
        """(rank,) the singular values of the matrix without its biases, divided by √(rows · columns)."""
        left, right = (side.means[:-1, : self.rank] for side in self.base[:2])
        squares = np.linalg.eigvals((left.T @ left / len(left)).astype(float) @ (right.T @ right / len(right))).real
        return np.sqrt(np.sort(squares)[::-1].clip(0)) * self.base.link.unit

    @property
    def effective_rank(self) -> int:
        """How many dimensions the data supports: those that stand out from the doubt about them."""
        if not self.base.is_bayesian:
            return int((self.spectrum > 1e-6 * self.spectrum[0]).sum())
        sides = [(side.means[:-1, : self.rank], side.variances[:-1, : self.rank]) for side in self.base[:2]]
        clarity = [means.var(axis=0) / (means.var(axis=0) + variances.mean(axis=0)) for means, variances in sides]
        return int((clarity[0] * clarity[1] > SUPPORTED).sum())

    def summary(self) -> dict[str, Any]:
        return {
            "n_rows": self.shape[0],
            "n_columns": self.shape[1],
            "solver": self.solver,
            "rank": self.rank,
            "effective_rank": self.effective_rank,
            "likelihood": self.likelihood.name,
            "sigma": self.likelihood.sigma,
            "levels": None if self.levels is None else self.levels.tolist(),
            "thresholds": None if self.thresholds is None else self.thresholds.tolist(),
            "iterations": len(self.history),
            "converged": self.converged,
            "stop_reason": self.stop_reason,
        }

    def latent(self, rows: Any, columns: Any) -> Array:
        """(n,) entries of the completed low-rank matrix."""
        return self._pairwise(rows, columns, metrics.latent)

    def latent_std(self, rows: Any, columns: Any) -> Array:
        """(n,) the posterior standard deviation of those entries."""
        if not self.base.is_bayesian:
            raise InputError(f"The {self.solver} solver gives no uncertainty. The variational and gibbs solvers do.")
        return self._pairwise(rows, columns, metrics.deviations)

    def predict(self, rows: Any, columns: Any) -> Array:
        """(n,) expected values in the user's units; for text levels, the median level."""
        return self._pairwise(rows, columns, lambda *at: Forecast.of(*at).typical(self.levels))

    def predict_proba(self, rows: Any, columns: Any) -> Array:
        """(n, K) the probability of each of `levels`."""
        self.require_levels("Probabilities")
        return self._pairwise(rows, columns, lambda *at: Forecast.of(*at).probabilities())

    def predict_batches(self, pairs: Any, proba: bool = False, **options: Any) -> Iterator[dict[str, Any]]:
        """Predictions for pairs in any source, in input order and bounded memory.

        Each batch has the arrays row, column, prediction and known; and with `proba`, p_LEVEL for each level.
        """
        return predicting.predict_batches(self, pairs, proba, options)

    def known(self, rows: Any, columns: Any) -> Array:
        """(n,) whether the model knows both ids of a pair."""
        return self.locate(*_pairs(rows, columns))[3]

    def evaluate(
        self, data: Any, *, top: int | None = None, seen: Any = None, relevant: Any = None, **options: Any
    ) -> dict[str, float]:
        """Errors on held-out data of any size: rmse, mae, log_loss, accuracy, n and n_unknown.

        With `top`, also ndcg and recall of each row's `top` recommendations, which leave out what is
        `seen` as in `recommend`. They should find the entries of `data` whose value is at least
        `relevant`: by default, those above the middle of the scale. `options` are those of `ingest`.
        """
        if top is None and (seen is not None or relevant is not None):
            raise InputError(
                "--seen, --include-seen and --relevant concern the lists that --top measures. Give it too."
            )
        errors = evaluating.errors(self, data, options)
        if not errors.n:
            raise InputError("There are no observations to evaluate.")
        metrics.warn_if_mostly_unknown(errors.n_unknown, errors.n)
        ranked = recommending.evaluate(self, data, top, seen, relevant, options) if top is not None else {}
        return errors.report(self.levels is not None) | ranked

    def recommend(
        self, rows: Any = None, n: int = 10, seen: Any = None, *, allow: Any = None, exclude: Any = None
    ) -> "pd.DataFrame":
        """Each row's `n` columns of highest latent score, as a frame of row, column, score and rank.

        Parameters
        ----------
        rows
            An id or ids; by default every row.
        seen
            Data whose entries are left out: by default what was just fitted. A loaded model holds no
            observations, so it needs them here, or False to leave nothing out.
        allow, exclude
            Ids of the only columns to consider, and of columns to pass over.
        """
        import pandas as pd

        frames = [
            pd.DataFrame(batch, copy=False)
            for batch in self.recommend_batches(rows, n, seen, allow=allow, exclude=exclude)
        ]
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_batches(
        self, rows: Any = None, n: int = 10, seen: Any = None, *, allow: Any = None, exclude: Any = None
    ) -> Iterator[dict[str, Array]]:
        """As `recommend`, in bounded memory: the same columns as arrays, for some rows at a time."""
        return recommending.recommend(self, rows, n, seen, allow, exclude)

    def similar(self, ids: Any, n: int = 10, *, axis: str = "columns") -> "pd.DataFrame":
        """The `n` nearest columns, or rows, by the cosine of their factors: id, neighbour, similarity and rank."""
        import pandas as pd

        return pd.DataFrame(recommending.similar(self, ids, n, axis))

    def fold_in(self, data: Any, **options: Any) -> "Model":
        """A model that also knows the new rows and columns in `data`, and shares this one's arrays.

        A new row is fitted to its entries in known columns, and a new column to its entries in known rows.
        An id with no such entry stays unknown, and known ones do not change. Weights are on the scale of
        the training data's. If a text id joins whole numbers, all on that side are given back as text.
        """
        pieces = list(readers.stream(data, self.reading(**options), Runner()))
        if not sum(piece.size for piece in pieces):
            raise InputError("There are no observations to fold in.")
        triples = join(pieces)
        rows, columns = folding.extend(
            self.rows, self.columns, self.base, triples, self.observed(triples.values), self.settings["mean_weight"]
        )
        return replace(self, rows=rows, columns=columns, seen=(*self.seen, Folded(triples)))

    def to_dask(self, kind: str = "predict", chunks: Any = "auto") -> Any:
        """The completed matrix as a lazy Dask array of `predict` or of `latent`, in the order of the ids."""
        return predicting.lazy_matrix(self, kind, chunks)

    def export_factors(self) -> tuple["pd.DataFrame", "pd.DataFrame"]:
        """`row_factors` and `column_factors` as frames indexed by id."""
        import pandas as pd

        sides = [(self.row_factors, self.row_ids, "row"), (self.column_factors, self.column_ids, "column")]
        rows, columns = (pd.DataFrame(x, pd.Index(names, name=axis)).add_prefix("factor_") for x, names, axis in sides)
        return rows, columns

    def save(self, path: Location, *, force: bool = False) -> None:
        """Write the model to a Zarr group. With `force`, replace an older model there."""
        with groups.Draft(path, "model", force) as draft:
            draft.write("row_ids", self.row_ids)
            draft.write("column_ids", self.column_ids)
            meta = {name: getattr(self, name) for name in _DESCRIPTION}
            levels = None if self.levels is None else self.levels.tolist()
            draft.publish(meta | {"levels": levels, "numbers": schema.write(draft, self.factors, "factors")})

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `save` writes, and so none of the observations."""
        description = (getattr(self, name) for name in _DESCRIPTION)
        return _restore, (self.row_ids, self.column_ids, self.factors, self.levels, *description)

    def __copy__(self) -> "Model":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Its arrays cannot be changed, so a copy shares them, and still knows what was seen."""
        return replace(self, history=deepcopy(self.history), settings=deepcopy(self.settings))

    # The rest serves the package's other modules.

    @cached_property
    def numbers(self) -> Array:
        return np.empty(0) if self.levels is None else level_numbers(self.levels)

    @property
    def mean(self) -> float:
        """Of the training values."""
        return float(self.settings["mean"])

    def require_levels(self, what: str) -> Array:
        if self.levels is None:
            raise InputError(f"{what} need levels, but this model is Gaussian. Fit with likelihood='probit' for them.")
        return self.levels

    def reading(self, **options: Any) -> Options:
        """Options under which data must use this model's levels."""
        if not options:
            return self._reading
        given, own = Options(**options).declared, self._reading.declared
        agree = list(map(folded, map(str, given))) == list(map(folded, map(str, own)))
        if len(given) and not agree and (len(own) or given.dtype == object):
            scale = f"the levels {', '.join(map(str, self.levels))}" if self.levels is not None else "no levels"
            raise InputError(f"The model has {scale}, by which all its data is read. Leave --levels out.")
        reading = replace(self._reading, **options)
        return reading if self.levels is None else replace(reading, levels=self.levels)

    @cached_property
    def _reading(self) -> Options:
        return Options(levels=self.levels, as_is=True)

    def observed(self, values: Coded) -> Array:
        """Values as the kernels take them: level codes, or floats."""
        distinct = (
            values.distinct if self.levels is None else nearest_level(values.distinct, self.numbers).astype(np.uint8)
        )
        return distinct[values.codes]

    def locate(self, rows: Coded, columns: Coded) -> tuple[Factors, Array, Array, Array]:
        """Factors that cover these pairs, each pair's row and column in them, and whether both are known."""
        found = self.rows.find(rows.distinct), self.columns.find(columns.distinct)
        (left, i), (right, j) = self.rows.view(found[0]), self.columns.view(found[1])
        known = assembly.take(found[0] >= 0, rows.codes) & assembly.take(found[1] >= 0, columns.codes)
        return (
            self.base._replace(rows=left, columns=right),
            assembly.take(i, rows.codes),
            assembly.take(j, columns.codes),
            known,
        )

    def _pairwise(self, rows: Any, columns: Any, compute: Any) -> Array:
        def part(rows: Any, columns: Any) -> tuple[Array, int]:
            factors, i, j, known = self.locate(ids.code_ids(rows), ids.code_ids(columns))
            results = [compute(factors, i[k : k + BATCH], j[k : k + BATCH]) for k in range(0, max(len(i), 1), BATCH)]
            return np.concatenate(results), len(known) - int(np.count_nonzero(known))

        (rows, columns), runner = _columns(rows, columns), Runner()
        step = max(BATCH, -(-len(rows) // runner.slots()))
        jobs = ((rows[k : k + step], columns[k : k + step]) for k in range(0, max(len(rows), 1), step))
        results, unknown = zip(*runner.each(part, jobs), strict=True)
        metrics.warn_if_mostly_unknown(sum(unknown), len(rows))
        return np.concatenate(results)


_DESCRIPTION = ("history", "converged", "stop_reason", "settings")


def load(path: Location) -> Model:
    """Read a model that `Model.save` wrote."""
    stored = groups.Stored.open(path, "model")
    factors, levels = schema.read(stored, Factors, "factors"), stored.meta["levels"]
    if levels is not None:
        levels = np.array(levels, dtype=object if isinstance(levels[0], str) else None)
    description = (stored.meta[name] for name in _DESCRIPTION)
    return _restore(stored.read("row_ids"), stored.read("column_ids"), factors, levels, *description)


def _restore(row_ids: Array, column_ids: Array, factors: Factors, levels: Array | None, *description: Any) -> Model:
    rows, columns = Axis(Index(row_ids), factors.rows), Axis(Index(column_ids), factors.columns)
    return Model(rows, columns, factors, levels, *description)


def _columns(rows: Any, columns: Any) -> tuple[Any, Any]:
    are_grids = all(isinstance(given, np.ndarray) and given.ndim > 1 for given in (rows, columns))
    if are_grids and rows.shape == columns.shape:
        rows, columns = rows.ravel(), columns.ravel()
    both = [ids.as_column(rows), ids.as_column(columns)]
    for side, given in enumerate((rows, columns)):
        if ids.is_single(given):
            both[side] = both[side].take(np.zeros(len(both[1 - side]), np.int64))
    check_lengths(tuple(both))
    return both[0], both[1]


def _pairs(rows: Any, columns: Any) -> tuple[Coded, Coded]:
    rows, columns = _columns(rows, columns)
    return ids.code_ids(rows), ids.code_ids(columns)


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array
