"""What a model tells of itself: its ids, how it was fitted, and its factors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

lazy import pandas as pd

from qmc_dask.data.scales import Scale
from qmc_dask.display import Summarised
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.likelihoods.choice import family_of

from . import summaries
from .loadings import Analysis
from .matrix import CompletedMatrix
from .schema import Description
lazy from .lazy import lazy_matrix


@dataclass(frozen=True, eq=False, repr=False)
class Facts(Summarised):
    matrix: CompletedMatrix
    description: Description

    @cached_property
    def row_ids(self) -> Array:
        """(rows,) int64 if all were whole numbers, and otherwise text. They are sorted, and any added later follow."""
        return self.matrix.rows.as_given(self.matrix.rows.ids)

    @cached_property
    def column_ids(self) -> Array:
        """(columns,) likewise."""
        return self.matrix.columns.as_given(self.matrix.columns.ids)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns that the model knows."""
        return len(self.matrix.rows), len(self.matrix.columns)

    @property
    def rank(self) -> int:
        """The dimensions that were fitted, beside any biases. `effective_rank` tells how many the data supports."""
        return self.matrix.base.rank

    @property
    def levels(self) -> Array | None:
        """(K,) the values that an entry can take, or None for real values."""
        return self.matrix.levels.values_or_none

    @property
    def scales(self) -> dict[str, Scale]:
        """Each column's `kind` and `levels`, by its id as text. It is empty if all share one scale."""
        return dict(self.matrix.scales.by_name)

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dictionary for each iteration, up to the one that gave this model."""
        return self.description.history

    @property
    def converged(self) -> bool:
        """Whether the solver's diagnostic says that more work would change little."""
        return self.description.converged

    @property
    def stop_reason(self) -> str:
        """Why the fit ended."""
        return self.description.stop_reason

    @property
    def diagnostics(self) -> dict[str, Any]:
        """That diagnostic; `leave_one_out_rmse`; `biases_rmse`, the same for biases alone; and `beats_biases`."""
        return self.description.diagnostics

    @property
    def settings(self) -> dict[str, Any]:
        """The solver, rank, likelihood and seed, whether given or chosen."""
        return self.description.settings

    @property
    def solver(self) -> str:
        """The solver's name."""
        return str(self.settings["solver"])

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood with what was learned filled in."""
        link, recoding = self.matrix.base.link, self.matrix.base.recoding
        return family_of(link, recoding).fitted(link, recoding)

    @property
    def thresholds(self) -> Array | None:
        """(K − 1,) on the scale of `latent`."""
        link = self.matrix.base.link
        return link.in_users_units(link.thresholds) if self.matrix.levels else None

    @cached_property
    def row_factors(self) -> Array:
        """(rows, width), such that `latent` equals ``row_factors @ column_factors.T``. Biases are among the columns."""
        self.matrix.check_has_values("row_factors")
        return summaries.row_factors(self.matrix.rows.whole, self.matrix.base)

    @cached_property
    def column_factors(self) -> Array:
        """(columns, width)."""
        self.matrix.check_has_values("column_factors")
        return summaries.column_factors(self.matrix.columns.whole, self.matrix.base)

    @cached_property
    def spectrum(self) -> Array:
        """(rank,) the singular values of the matrix without its biases, divided by √(rows · columns)."""
        return summaries.spectrum(self.matrix.base)

    @property
    def effective_rank(self) -> int:
        """The dimensions that matter: those that the data supports, down to a tenth of the stronger ones' variance."""
        return summaries.effective_rank(self.matrix.base, self.diagnostics)

    def summary(self) -> dict[str, Any]:
        size = {"n_rows": self.shape[0], "n_columns": self.shape[1], "solver": self.solver}
        for name, side in [("row", self.matrix.base.rows), ("column", self.matrix.base.columns)]:
            if encoder := side.prior.encoder:
                size[f"{name}_features"] = encoder.summary()
        if updates := self.settings.get("updates"):
            size["entries_in_updates"] = updates
        if not self.matrix.has_values:
            return size
        return (
            size
            | {
                "rank": self.rank,
                "effective_rank": self.effective_rank,
                "likelihood": self.likelihood.name,
                "sigma": self.likelihood.given["sigma"],
                "levels": None if self.levels is None else self.levels.tolist(),
                "thresholds": None if self.thresholds is None else self.thresholds.tolist(),
                "iterations": len(self.history),
                "converged": self.converged,
                "stop_reason": self.stop_reason,
            }
            | self.diagnostics
            | self.matrix.scales.summary()
        )

    def to_dask(self, kind: str = "predict", chunks: Any = "auto") -> Any:
        """The completed matrix as a lazy Dask array of `predict` or of `latent`, in the order of the ids."""
        self.matrix.check_has_values("to_dask")
        return lazy_matrix(self.matrix, kind, chunks)

    def export_factors(self, biases: bool = True) -> tuple[pd.DataFrame, pd.DataFrame]:
        """`row_factors` and `column_factors` as frames indexed by id. The biases have names, and can be left out."""
        names = summaries.lane_names(self.matrix.base, self.row_factors.shape[1])
        sides = [(self.row_factors, self.row_ids, "row"), (self.column_factors, self.column_ids, "column")]
        rows, columns = (pd.DataFrame(x, pd.Index(index, name=axis), names) for x, index, axis in sides)
        return (rows, columns) if biases else (rows.iloc[:, : self.rank], columns.iloc[:, : self.rank])

    def loadings(self, factors: int | None = None, *, rotate: bool = True, biases: bool = True) -> pd.DataFrame:
        """Each column's correlation with each factor, by name; and its `bias`, in its own deviations.

        By default there are as many `factors` as matter, rotated by varimax. An unordered column has a line for each
        category but its rarest, which sets that one against all rarer ones.
        """
        self.matrix.check_has_values("loadings")
        found, margins = Analysis.of(self.matrix.factors, factors, rotate), self.matrix.base.recoding.margins
        index = pd.Index(margins.facet_names if margins else self.column_ids, name="column")
        frame = pd.DataFrame(found.loadings, index, found.names)
        return frame.assign(bias=found.biases) if biases else frame

    def scores(self, factors: int | None = None, *, rotate: bool = True) -> pd.DataFrame:
        """Each row's place on the factors of `loadings`. For a roll call, these are the ideal points."""
        self.matrix.check_has_values("scores")
        found = Analysis.of(self.matrix.factors, factors, rotate)
        return pd.DataFrame(found.scores(self.matrix.rows.whole), pd.Index(self.row_ids, name="row"), found.names)
