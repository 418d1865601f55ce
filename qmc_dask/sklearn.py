"""Adapters for scikit-learn. Only this module imports it."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .errors import InputError
from .fitting import fit
from .ingestion import ingest
from .metrics import Forecast


class _Estimator(BaseEstimator):
    def _fit(self, data: Any) -> Self:
        names = "rank", "solver", "likelihood", "max_iter", "tol", "seed", "threads"
        observations = ingest(data, levels=self.levels, as_is=True, progress=False)
        self.model_ = fit(observations, progress=False, **{name: getattr(self, name) for name in names})
        self.n_iter_ = len(self.model_.history)
        return self


class MatrixCompleter(RegressorMixin, _Estimator):
    """Predicts a value from a (row id, column id) pair. The parameters are those of `qmc_dask.fit`.

    Attributes
    ----------
    model_ : qmc_dask.Model
    """

    def __init__(
        self, rank: int | None = None, solver: Any = "auto", likelihood: Any = None, levels: Any = None,
        max_iter: int | None = None, tol: float | None = None, seed: int = 0, threads: int | None = None,
    ) -> None:  # fmt: skip
        self.rank, self.solver, self.likelihood, self.levels = rank, solver, likelihood, levels
        self.max_iter, self.tol, self.seed, self.threads = max_iter, tol, seed, threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`X` is (n, 2): row ids and column ids."""
        self.n_features_in_ = 2
        return self._fit((*_pairs(X), y, *([] if sample_weight is None else [sample_weight])))

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(*_pairs(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, K), in the order of ``model_.levels``."""
        check_is_fitted(self)
        return self.model_.predict_proba(*_pairs(X))


class OrdinalImputer(OneToOneFeatureMixin, TransformerMixin, _Estimator):
    """Fills the NaNs of a table whose columns share one scale. Every row is folded in from its own answers.

    `fill` is "expected", or "level" for the median level. The other parameters are those of `qmc_dask.fit`.
    """

    def __init__(
        self, rank: int | None = None, solver: Any = "auto", likelihood: Any = None, levels: Any = None,
        fill: str = "expected", max_iter: int | None = None, tol: float | None = None, seed: int = 0,
        threads: int | None = None,
    ) -> None:  # fmt: skip
        self.rank, self.solver, self.likelihood, self.levels, self.fill = (rank, solver, likelihood, levels, fill)
        self.max_iter, self.tol, self.seed, self.threads = max_iter, tol, seed, threads

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.fill not in ("expected", "level"):
            raise InputError(f"fill must be 'expected' or 'level', not {self.fill!r}.")
        return self._fit(validate_data(self, X, dtype=float, ensure_all_finite="allow-nan"))

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=False, copy=True)
        model, blank = self.model_, np.isnan(table)
        rows, columns = np.nonzero(~blank & blank.any(axis=1, keepdims=True))
        first = model.shape[0]
        if len(rows):
            values = table[rows, columns]
            if model.levels is not None:  # A fold of training data may have missed a rare level.
                values = model.levels[abs(values[:, None] - model.levels).argmin(axis=1)]
            model = model.fold_in((first + rows, columns, values))
        rows, columns = np.nonzero(blank)
        forecast = Forecast.of(model.factors, model.rows.find(first + rows), np.ascontiguousarray(columns))
        by_level = self.fill == "level" and model.levels is not None
        table[blank] = model.numbers[forecast.median()] if by_level else forecast.expected(model.numbers)
        return np.asarray(table)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _pairs(X: Any) -> tuple[Any, Any]:
    table = X if hasattr(X, "shape") else np.array(X, dtype=object)
    if len(table.shape) != 2 or table.shape[1] != 2:
        raise InputError(f"X must have two columns, row ids and column ids, but its shape is {table.shape}.")
    cells = getattr(table, "iloc", table)
    return cells[:, 0], cells[:, 1]
