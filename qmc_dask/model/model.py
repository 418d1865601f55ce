"""The fitted model, the same for every solver. It needs no cluster and no training data."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.scales import Scale
from qmc_dask.data.triples import join
from qmc_dask.display import Summarised
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.likelihoods.choice import family_of
from qmc_dask.parallel.choice import asked_for
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.fields import Source
from qmc_dask.store import groups, locations
from qmc_dask.store.lazy import LazyArray
from qmc_dask.store.locations import Location
from qmc_dask.store.manifests import owner_of

from . import evaluate as evaluating
from . import fold_in as folding
from . import outliers as outlying
from . import predict as predicting
from . import recommend as recommending
from . import results, schema, summaries
from .loadings import Analysis
from .matrix import CompletedMatrix, Entries, warn_if_mostly_unknown
from .ranking import Folded, SeenSoFar
from .schema import Description

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Model(Summarised):
    """A completed matrix. `qmc_dask.fit` and `qmc_dask.load` make one.

    Methods that take `rows` and `columns` take the user's ids, pair by pair; a single id is paired with
    every id of the other argument. An unknown id gets the prior's prediction. Methods that take a
    `client` run on that Dask cluster, and otherwise on all cores.
    """

    matrix: CompletedMatrix
    description: Description
    seen: SeenSoFar = field(default_factory=SeenSoFar)

    @property
    def row_ids(self) -> Array:
        """(rows,) int64 if all are whole numbers, and otherwise text. They are sorted, and any folded in follow."""
        return self.matrix.rows.ids

    @property
    def column_ids(self) -> Array:
        """(columns,) likewise."""
        return self.matrix.columns.ids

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
        return summaries.row_factors(self.matrix.rows.whole, self.matrix.base)

    @cached_property
    def column_factors(self) -> Array:
        """(columns, width)."""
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
        return (
            {
                "n_rows": self.shape[0],
                "n_columns": self.shape[1],
                "solver": self.solver,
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

    def latent(self, rows: Any, columns: Any) -> Array:
        """(n,) entries of the completed low-rank matrix."""
        return predicting.pairwise(self.matrix, rows, columns, Entries.latent)

    def latent_std(self, rows: Any, columns: Any) -> Array:
        """(n,) the posterior standard deviation of those entries."""
        if not self.matrix.base.is_bayesian:
            raise InputError(f"The {self.solver} solver gives no uncertainty. The variational and gibbs solvers do.")
        return predicting.pairwise(self.matrix, rows, columns, Entries.latent_deviations)

    def predict(self, rows: Any, columns: Any) -> Array:
        """(n,) expected values in the user's units; for text, the median level or the likeliest category."""
        return predicting.pairwise(self.matrix, rows, columns, Entries.predictions)

    def predict_proba(self, rows: Any, columns: Any) -> Array:
        """(n, K) the probability of each of `levels`, or of those in the column's own scale."""
        self.matrix.check_has_probabilities(columns)
        return predicting.pairwise(self.matrix, rows, columns, Entries.probabilities)

    def predict_batches(
        self, pairs: Any, proba: bool = False, *, client: Any = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Predictions for pairs in any source, in input order and bounded memory.

        Each batch has the arrays row, column, prediction and known; and with `proba`, p_LEVEL for each level.
        """
        runner = self._runner(client, pairs)
        return predicting.predict_batches(self.matrix, pairs, proba, options, runner, results.as_it_is)

    def write_predictions(
        self,
        pairs: Any,
        path: Location | None,
        proba: bool = False,
        *,
        client: Any = None,
        force: bool = False,
        **options: Any,
    ) -> None:
        """Write `predict_batches` to a .csv, .tsv or .parquet file, or to standard output if `path` is None.

        A path that ends in a slash becomes a folder of Parquet files, each written by the task that computed it. On a
        cluster so does one that ends in .parquet, or has no extension.
        """
        runner = self._runner(client, pairs)
        batches = partial(predicting.predict_batches, self.matrix, pairs, proba, options, runner)
        results.write(batches, path, runner, force, self._inputs(pairs))

    def known(self, rows: Any, columns: Any) -> Array:
        """(n,) whether the model knows both ids of a pair."""
        _, known = self.matrix.locate(*map(ids.code_ids, predicting.paired(rows, columns)))
        return known

    def evaluate(
        self,
        data: Any,
        *,
        top: int | None = None,
        seen: Any = None,
        relevant: Any = None,
        client: Any = None,
        **options: Any,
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
        if top is not None:
            self.matrix.check_shares_a_scale("--top")
        runner = self._runner(client, data, seen)
        errors = evaluating.errors(self.matrix, data, options, runner)
        if not errors.n:
            raise InputError("There are no observations to evaluate.")
        warn_if_mostly_unknown(errors.n_unknown, errors.n)
        means = errors.means(self.matrix.levels)
        if top is None:
            return means
        wanted = recommending.relevant_entries(self.matrix, data, options, relevant, self.settings["mean"], runner)
        return means | recommending.evaluate(self.matrix, self.seen, wanted, top, seen, runner)

    def outliers(
        self, data: Any = None, threshold: float = 5.0, *, client: Any = None, **options: Any
    ) -> "pd.DataFrame":
        """The observations that lie over `threshold` deviations of the noise from their predictions, furthest first.

        The frame has row, column, value, prediction and deviations. `data` is by default what was just fitted, and
        `options` are those of `ingest`. A pair with an unknown id is never listed.
        """
        import pandas as pd

        if data is None and self.seen.fitted is None:
            raise InputError("A loaded model holds no observations. Give the data in which to look for outliers.")
        data = self.seen.fitted.data if data is None and self.seen.fitted else data
        runner = self._runner(client, data)
        return pd.DataFrame(outlying.find(self.matrix, data, threshold, self.settings["mean_weight"], options, runner))

    def recommend(
        self,
        rows: Any = None,
        n: int = 10,
        seen: Any = None,
        *,
        allow: Any = None,
        exclude: Any = None,
        client: Any = None,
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
            for batch in self.recommend_batches(rows, n, seen, allow=allow, exclude=exclude, client=client)
        ]
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_batches(
        self,
        rows: Any = None,
        n: int = 10,
        seen: Any = None,
        *,
        allow: Any = None,
        exclude: Any = None,
        client: Any = None,
    ) -> Iterator[dict[str, Array]]:
        """As `recommend`, in bounded memory: the same columns as arrays, for some rows at a time."""
        runner = self._runner(client, seen)
        return recommending.recommend(self.matrix, self.seen, rows, n, seen, allow, exclude, runner, results.as_it_is)

    def write_recommendations(
        self, path: Location | None, rows: Any = None, n: int = 10, seen: Any = None, *,
        allow: Any = None, exclude: Any = None, client: Any = None, force: bool = False,
    ) -> None:  # fmt: skip
        """Write `recommend_batches` to a file or a folder, as `write_predictions` does."""
        runner = self._runner(client, seen)
        batches = partial(recommending.recommend, self.matrix, self.seen, rows, n, seen, allow, exclude, runner)
        results.write(batches, path, runner, force, self._inputs(seen))

    def similar(self, ids: Any, n: int = 10, *, axis: str = "columns") -> "pd.DataFrame":
        """The `n` nearest columns, or rows, by the cosine of their factors: id, neighbour, similarity and rank."""
        import pandas as pd

        return pd.DataFrame(recommending.similar(self.matrix, ids, n, axis))

    def fold_in(self, data: Any, **options: Any) -> "Model":
        """A model that also knows the new rows and columns in `data`, and shares this one's arrays.

        A new row is fitted to its entries in known columns, and a new column to its entries in known rows.
        An id with no such entry stays unknown, and known ones do not change. Weights are on the scale of
        the training data's. If a text id joins whole numbers, all on that side are given back as text.
        """
        pieces = list(readers.stream(data, self.matrix.reading(options), Runner()))
        if not sum(piece.size for piece in pieces):
            raise InputError("There are no observations to fold in.")
        triples = join(pieces)
        matrix = folding.extend(self.matrix, triples, self.settings["mean_weight"])
        return replace(self, matrix=matrix, seen=self.seen._replace(folded=(*self.seen.folded, Folded(triples))))

    def to_dask(self, kind: str = "predict", chunks: Any = "auto") -> Any:
        """The completed matrix as a lazy Dask array of `predict` or of `latent`, in the order of the ids."""
        from .lazy import lazy_matrix  # Dask's arrays are slow to import.

        return lazy_matrix(self.matrix, kind, chunks)

    def export_factors(self, biases: bool = True) -> tuple["pd.DataFrame", "pd.DataFrame"]:
        """`row_factors` and `column_factors` as frames indexed by id. The biases have names, and can be left out."""
        import pandas as pd

        names = summaries.lane_names(self.matrix.base, self.row_factors.shape[1])
        sides = [(self.row_factors, self.row_ids, "row"), (self.column_factors, self.column_ids, "column")]
        rows, columns = (pd.DataFrame(x, pd.Index(index, name=axis), names) for x, index, axis in sides)
        return (rows, columns) if biases else (rows.iloc[:, : self.rank], columns.iloc[:, : self.rank])

    def loadings(self, factors: int | None = None, *, rotate: bool = True, biases: bool = True) -> "pd.DataFrame":
        """Each column's correlation with each factor, by name; and its `bias`, in its own deviations.

        By default there are as many `factors` as matter, rotated by varimax. An unordered column has a line for each
        category but its rarest, which sets that one against all rarer ones.
        """
        import pandas as pd

        found, margins = Analysis.of(self.matrix.factors, factors, rotate), self.matrix.base.recoding.margins
        index = pd.Index(margins.facet_names if margins else self.column_ids, name="column")
        frame = pd.DataFrame(found.loadings, index, found.names)
        return frame.assign(bias=found.biases) if biases else frame

    def scores(self, factors: int | None = None, *, rotate: bool = True) -> "pd.DataFrame":
        """Each row's place on the factors of `loadings`. For a roll call, these are the ideal points."""
        import pandas as pd

        found = Analysis.of(self.matrix.factors, factors, rotate)
        return pd.DataFrame(found.scores(self.matrix.rows.whole), pd.Index(self.row_ids, name="row"), found.names)

    def save(self, path: Location, *, force: bool = False) -> None:
        """Write the model to a Zarr group. With `force`, replace an older model there."""
        groups.check_target(path, "model", force)
        if groups.is_published(url := locations.locate(path)):
            replaced = groups.Stored.open(url).generation
            for array in self.matrix.stored_arrays:
                if array.folder.endswith(replaced):
                    array.move_aside()
        schema.write(path, *self._flattened(), force)

    def _flattened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        matrix = self.matrix
        return schema.flatten(
            matrix.rows.tall_ids, matrix.columns.tall_ids, matrix.factors, matrix.levels, self.description
        )

    def _runner(self, client: Any, *data: Any) -> Runner:
        """Workers must see any stores, and this model if it is too large to send."""
        runner = asked_for(client)
        if runner.is_cluster:
            check_cluster(runner, *readers.stores_in(list(data)), *(f"{x}/zarr.json" for x in self.matrix.folders))
        return runner

    def _inputs(self, data: Any) -> list[str]:
        return [*readers.places([data]), *map(owner_of, self.matrix.folders)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `save` writes, and so none of the observations."""
        values, meta = self._flattened()
        return _unpickle, ({name: np.asarray(x) if isinstance(x, LazyArray) else x for name, x in values.items()}, meta)

    def __copy__(self) -> "Model":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Its arrays cannot be changed, so a copy shares them, and still knows what was seen."""
        return replace(self, description=deepcopy(self.description))


def load(path: Location, *, in_memory: bool = False) -> Model:
    """Open a model that `Model.save` wrote.

    The factors of a side with over a million or so ids are read as they are needed, so the model must stay where it
    is while it is in use. With `in_memory` all is read now, which makes single answers quicker.
    """
    return Model(*schema.read(path, in_memory))


def _unpickle(values: dict[str, Any], meta: dict[str, Any]) -> Model:
    return Model(*schema.restore(Source(values), meta))
