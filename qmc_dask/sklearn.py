"""Adapters for scikit-learn. Only this module imports it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from qmc_dask.data.cells import BadCell, Coded
from qmc_dask.data.census import Census
from qmc_dask.data.ids import code_ids
from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.fitting import fit
from qmc_dask.ingestion.checks.ranges import share_a_scale
from qmc_dask.ingestion.checks.strays import Histogram, Strays, check_strays
from qmc_dask.ingestion.options import Options, number, spelled
from qmc_dask.ingestion.pipeline import ingest
from qmc_dask.ingestion.values import code_values
from qmc_dask.model.features import Descriptions
from qmc_dask.model.fold_in import extend
from qmc_dask.model.matrix import CompletedMatrix, Entries, reading_with

_STRAYS_ADVICE = "Make NaN of what means no answer; if all are real, give as_is=True."


class _Estimator(BaseEstimator):
    def _on_one_scale(self, data: Any, **reading: Any) -> Observations:
        observations = ingest(data, levels=self.levels, as_is=True, progress=False, **reading)
        if self.levels is None and not self.as_is:
            _check_values(observations.to_frame()["value"].to_numpy(float))
        return observations

    def _fit(self, observations: Observations) -> Self:
        names = "rank", "solver", "likelihood", "max_iter", "tol", "seed", "threads"
        self.model_ = fit(observations, progress=False, **{name: getattr(self, name) for name in names})
        self.n_iter_ = len(self.model_.history)
        return self


def _share_a_scale(cells: np.ndarray) -> bool:
    if cells.dtype == object:
        return False
    columns = np.arange(cells.shape[1])
    return share_a_scale(Census.of(columns.astype(str), np.ascontiguousarray(cells.T), {}, {}), columns)


def _check_values(values: np.ndarray) -> None:
    try:
        check_strays(Histogram.among(values), Options())
    except Strays as strays:
        raise InputError(
            f"The values {', '.join(map(spelled, strays.values))} stand apart from the others. {_STRAYS_ADVICE}"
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
            return self._fit(self._on_one_scale((*self._pairs(X, reset=True), y, *weights)))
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
    """Fills the blanks of a table, on one scale or on each column's own. Every row is folded in from its own answers.

    `fill` is "expected", or "level" for a value that the column can hold. Words always get the latter, and make the
    result an array of objects. The keys of `types` are the columns' names, or for an array their places from 0. The
    other parameters are those of `qmc_dask.fit`.
    """

    def __init__(
        self, rank: int | None = None, solver: Any = "auto", likelihood: Any = None, levels: Any = None,
        fill: str = "expected", max_iter: int | None = None, tol: float | None = None, seed: int = 0,
        threads: int | None = None, as_is: bool = False, types: Any = None,
    ) -> None:  # fmt: skip
        self.rank, self.solver, self.likelihood, self.levels, self.fill = (rank, solver, likelihood, levels, fill)
        self.max_iter, self.tol, self.seed, self.threads, self.as_is = max_iter, tol, seed, threads, as_is
        self.types = types

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.fill not in ("expected", "level"):
            raise InputError(f"fill must be 'expected' or 'level', not {self.fill!r}.")
        cells = self._cells(X, reset=True)
        if self.types is not None or (self.levels is None and not _share_a_scale(cells)):
            return self._fit(self._on_own_scales(X, cells))
        blank = np.isnan(self._numbers(cells, Options(levels=self.levels)))
        return self._fit(self._on_one_scale(np.ma.array(np.where(blank, np.nan, cells), mask=blank), wide=True))

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        cells, matrix = self._cells(X, reset=False), self.model_.matrix
        if any(scale.levels.are_words for scale in matrix.scales.by_name.values()) or matrix.levels.are_words:
            cells = cells.astype(object)
        table = cells[:, matrix.columns.ids]
        blank, numbers = self._read(table, matrix)
        rows, columns = np.nonzero(~np.isnan(numbers) & blank.any(axis=1, keepdims=True))
        first, values = len(matrix.rows), numbers[rows, columns]
        if len(rows):  # A fold of training data may have missed a rare level, so the nearest is taken.
            coded = code_ids(first + rows), code_ids(matrix.columns.ids[columns]), Coded(np.arange(len(rows)), values)
            matrix = extend(matrix, Triples(*coded), Descriptions(), mean_weight=0.0)
        rows, columns = np.nonzero(blank)
        entries = matrix.entries(matrix.rows.find(first + rows), np.ascontiguousarray(columns))
        cells[rows, matrix.columns.ids[columns]] = entries.compute(
            partial(Entries.fills, expected=self.fill == "expected")
        )
        return cells

    def _cells(self, X: Any, reset: bool) -> np.ndarray:
        """A copy of the table: in floats, or in objects if it has words."""
        given = X.select_dtypes(exclude="number").to_numpy() if hasattr(X, "select_dtypes") else X
        given = np.array(given, object) if isinstance(given, list) else given
        is_text = getattr(getattr(given, "dtype", None), "kind", "") in ("O", "U")
        has_words = is_text and any(isinstance(cell, str) and number(cell) is None for cell in np.ravel(given))
        if has_words or Options(levels=self.levels).declared.are_words:
            return validate_data(self, X, dtype=object, ensure_all_finite=False, reset=reset, copy=True)
        return validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=reset, copy=True)

    def _on_own_scales(self, X: Any, cells: np.ndarray) -> Observations:
        """The columns' ids are their places. A frame is read as it is, since its types may give an order."""
        places = {str(name): k for k, name in enumerate(getattr(self, "feature_names_in_", ()))}
        types = self.types or "auto"
        if isinstance(types, Mapping):
            types = {places.get(name, name): kind for name, kind in types.items()}
        frame = X if isinstance(X, pd.DataFrame) and cells.dtype == object else pd.DataFrame(cells)
        frame, items = frame.set_axis(range(cells.shape[1]), axis=1).reset_index(drop=True), range(cells.shape[1])
        try:
            return ingest(frame, types=types, levels=self.levels, items=items, as_is=self.as_is, progress=False)
        except InputError as error:
            if "stands apart" not in str(error):
                raise
            raise InputError(f"{str(error).partition(' If it is')[0]} {_STRAYS_ADVICE}") from None

    def _read(self, table: np.ndarray, matrix: CompletedMatrix) -> tuple[np.ndarray, np.ndarray]:
        """Which cells are blank; and all as numbers, with NaN also for a category that the fit never saw."""
        if not matrix.scales:
            numbers = self._numbers(table, reading_with(matrix.levels) if matrix.levels.are_words else Options())
            return np.isnan(numbers), numbers
        blank, numbers = np.empty(table.shape, bool), np.empty(table.shape)
        for j, scale in enumerate(matrix.scales.by_name.values()):
            if scale.levels.are_words:
                codes, words = pd.factorize(table[:, j])
                meaning = reading_with(scale.levels).meaning
                found = np.array([*(meaning(str(word).strip()) for word in words), np.nan])[codes]
            else:
                found = self._numbers(table[:, [j]], Options(), int(matrix.columns.ids[j]))[:, 0]
                found = (
                    found if scale.is_ordered else np.where(np.isin(found, scale.levels.numbers), found, found + np.inf)
                )
            blank[:, j], numbers[:, j] = np.isnan(found), np.where(np.isinf(found), np.nan, found)
        return blank, numbers

    @staticmethod
    def _numbers(cells: np.ndarray, options: Options, first_column: int = 0) -> np.ndarray:
        """Words are their places among the levels, and blanks NaN."""
        if cells.dtype != object:
            return cells
        try:
            return code_values(cells.ravel(), options).decoded().reshape(cells.shape)
        except BadCell as fault:
            line, column = divmod(fault.position, cells.shape[1])
            raise InputError(f"X[{line}, {first_column + column}]: {fault.reason}.") from None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
