"""Adapters for scikit-learn. Only this module imports it."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from qmc_dask.data.cells import BadCell
from qmc_dask.errors import InputError
from qmc_dask.fitting import fit
from qmc_dask.ingestion.checks.strays import Histogram, Strays, check_strays
from qmc_dask.ingestion.options import Options, spelled
from qmc_dask.ingestion.pipeline import ingest
from qmc_dask.ingestion.values import code_values
from qmc_dask.model.matrix import Entries


class _Estimator(BaseEstimator):
    def _fit(self, data: Any, **reading: Any) -> Self:
        names = "rank", "solver", "likelihood", "max_iter", "tol", "seed", "threads"
        observations = ingest(data, levels=self.levels, as_is=True, progress=False, **reading)
        if self.levels is None and not self.as_is:
            _check_values(observations.to_frame()["value"].to_numpy(float))
        self.model_ = fit(observations, progress=False, **{name: getattr(self, name) for name in names})
        self.n_iter_ = len(self.model_.history)
        return self


def _check_values(values: np.ndarray) -> None:
    try:
        check_strays(Histogram.among(values), Options())
    except Strays as strays:
        raise InputError(
            f"The values {', '.join(map(spelled, strays.values))} stand apart from the scale of the others. "
            "If they mean no answer, make them NaN; if they are real, give as_is=True."
        ) from None


class MatrixCompleter(RegressorMixin, _Estimator):
    """Predicts a value from a (row id, column id) pair. The parameters are those of `qmc_dask.fit`.

    Attributes
    ----------
    model_ : qmc_dask.Model
    classes_
        The levels, in the order of `predict_proba`: sorted, words too, as scikit-learn assumes.
        A Gaussian model has none.
    """

    def __init__(
        self, rank: int | None = None, solver: Any = "auto", likelihood: Any = None, levels: Any = None,
        max_iter: int | None = None, tol: float | None = None, seed: int = 0, threads: int | None = None,
        as_is: bool = False,
    ) -> None:  # fmt: skip
        self.rank, self.solver, self.likelihood, self.levels = rank, solver, likelihood, levels
        self.max_iter, self.tol, self.seed, self.threads, self.as_is = max_iter, tol, seed, threads, as_is

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`X` is (n, 2): row ids and column ids."""
        if y is None:
            raise InputError("MatrixCompleter requires y to be passed, but the target y is None.")
        weights = [] if sample_weight is None else [sample_weight]
        try:
            return self._fit((*self._pairs(X, reset=True), y, *weights))
        except BadCell as fault:
            if self.levels is None or not np.isin(y, np.arange(len(Options(levels=self.levels).declared))).all():
                raise
            raise InputError(
                f"{fault} cross_val_predict numbers the values from 0 before it asks for probabilities, so give it "
                "y as numbers in the order of the levels, and leave levels out."
            ) from None

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(*self._pairs(X))

    @available_if(lambda self: not hasattr(self, "model_") or hasattr(self, "classes_"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, K), in the order of `classes_`. A Gaussian model has neither."""
        check_is_fitted(self)
        return self.model_.predict_proba(*self._pairs(X))[:, np.argsort(self.model_.matrix.levels.values)]

    @property
    def classes_(self) -> np.ndarray:
        if self.model_.levels is None:
            raise AttributeError("A Gaussian model has no classes_. Fit with likelihood='probit' for them.")
        return np.sort(self.model_.levels)

    def _pairs(self, X: Any, reset: bool = False) -> tuple[Any, Any]:
        table: Any = X if hasattr(X, "shape") else np.array(X, dtype=object)
        if hasattr(table, "tocsr"):
            raise InputError(
                "X must have two columns of ids, so it cannot be sparse. qmc_dask.fit takes a sparse matrix."
            )
        if len(table.shape) == 2:
            validate_data(self, table, reset=reset, skip_check_array=True)
        if len(table.shape) != 2 or table.shape[1] != 2:
            raise InputError(
                f"X must have two columns, row ids and column ids, but its shape is {table.shape}. Reshape your data."
            )
        if hasattr(table, "column_names"):
            return table.column(0), table.column(1)
        cells = getattr(table, "iloc", table)
        return cells[:, 0], cells[:, 1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags


class OrdinalImputer(OneToOneFeatureMixin, TransformerMixin, _Estimator):
    """Fills the blanks of a table whose columns share one scale. Every row is folded in from its own answers.

    `fill` is "expected", or "level" for the median level. If `levels` are words, so are the table's cells, and each
    blank gets the median. The other parameters are those of `qmc_dask.fit`.
    """

    def __init__(
        self, rank: int | None = None, solver: Any = "auto", likelihood: Any = None, levels: Any = None,
        fill: str = "expected", max_iter: int | None = None, tol: float | None = None, seed: int = 0,
        threads: int | None = None, as_is: bool = False,
    ) -> None:  # fmt: skip
        self.rank, self.solver, self.likelihood, self.levels, self.fill = (rank, solver, likelihood, levels, fill)
        self.max_iter, self.tol, self.seed, self.threads, self.as_is = max_iter, tol, seed, threads, as_is

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.fill not in ("expected", "level"):
            raise InputError(f"fill must be 'expected' or 'level', not {self.fill!r}.")
        cells, numbers = self._read(X, reset=True)
        return self._fit(np.ma.array(np.where(np.isnan(numbers), np.nan, cells), mask=np.isnan(numbers)), wide=True)

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        (cells, numbers), model = self._read(X, reset=False), self.model_
        blank, first = np.isnan(numbers), model.shape[0]
        rows, columns = np.nonzero(~blank & blank.any(axis=1, keepdims=True))
        if len(rows):
            levels = model.matrix.levels  # A fold of training data may have missed a rare one, so take the nearest.
            model = model.fold_in((first + rows, columns, levels.decode(levels.encode(numbers[rows, columns]))))
        rows, columns = np.nonzero(blank)
        entries = model.matrix.entries(model.matrix.rows.find(first + rows), np.ascontiguousarray(columns))
        cells[blank] = entries.compute(partial(Entries.fills, expected=self.fill == "expected"))
        return cells

    def _read(self, X: Any, reset: bool) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the table, and its cells as numbers: words are their places among the levels, and blanks NaN."""
        options = Options(levels=self.levels)
        if not options.declared.are_words:
            cells = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=reset, copy=True)
            return cells, cells
        cells = validate_data(self, X, dtype=object, ensure_all_finite=False, reset=reset, copy=True)
        try:
            coded = code_values(cells.ravel(), options)
        except BadCell as fault:
            line, column = divmod(fault.position, cells.shape[1])
            raise InputError(f"X[{line}, {column}]: {fault.reason}.") from None
        return cells, coded.decoded().reshape(cells.shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
