"""The fitted model, the same for every solver. It needs no cluster and no training data."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd

from qmc_dask.data import ids
from qmc_dask.data.observations import COPYING
from qmc_dask.data.triples import join
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.choice import asked_for, choose_runner
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.fields import Source
from qmc_dask.store import groups, locations
from qmc_dask.store.lazy import LazyArray
from qmc_dask.store.locations import Location
from qmc_dask.store.manifests import owner_of

from . import evaluate as evaluating
from . import evaluate_lists, results, schema
from . import fold_in as folding
from . import outliers as outlying
from . import predict as predicting
from . import recommend as recommending
from .catalogue import Catalogue, Choosers
from .facts import Facts
from .features import Descriptions
from .matrix import CompletedMatrix, Entries
from .recommend import Request
from .schema import Contents
from .seen import Folded, Seen, SeenSoFar
lazy from . import update as updating


@dataclass(frozen=True, eq=False, repr=False)
class Model(Facts):
    """A completed matrix. `qmc_dask.fit` and `qmc_dask.load` make one.

    Methods that take `rows` and `columns` take the user's ids, pair by pair; a single id is paired with
    every id of the other argument. An unknown id gets the prior's prediction. Methods that take a
    `client` run on that Dask cluster, and otherwise on all cores.
    """

    catalogue: Catalogue
    seen: SeenSoFar

    @classmethod
    def of(cls, contents: Contents, fitted: Seen | None = None) -> Model:
        matrix, description, tastes = contents
        return cls(matrix, description, Catalogue(matrix, description.settings["mean"], tastes), SeenSoFar(fitted))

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
        self, data: Any, *, top: int | None = None, seen: Any = None, relevant: Any = None, by: str | None = None,
        include_seen: bool = False, client: Any = None, **options: Any,
    ) -> dict[str, float]:  # fmt: skip
        """Errors on held-out data of any size: rmse, mae, log_loss, accuracy, n and n_unknown.

        Beside rmse stand its standard error, that of the biases alone, and its parts for known and unknown ids:
        rmse_se, baseline_rmse, rmse_known and rmse_unknown.

        With `top`, likewise ndcg and recall of each row's `top` recommendations, against those of the most popular
        columns. `seen`, `by` and `include_seen` are as in `recommend`. The lists should find the entries of `data`
        whose value is at least `relevant`: by default, those above the middle of the scale. For clicks there are only
        these figures, of a top 10 by default. `options` are those of `ingest`.
        """
        matrix = self.matrix
        top = 10 if top is None and not matrix.has_values else top
        if top is None and (include_seen or any(x is not None for x in (seen, relevant, by))):
            raise InputError(
                "--seen, --include-seen, --by and --relevant concern the lists that --top measures. Give it too."
            )
        if top is not None:
            matrix.check_shares_a_scale("--top")
        runner = self._runner(client, data, seen)
        means = evaluating.means(matrix, self.settings["mean"], data, options, runner) if matrix.has_values else {}
        if top is None:
            return means
        wanted = evaluate_lists.relevant_entries(matrix, data, options, relevant, self.settings["mean"], runner)
        request = Request(None, top, seen, by or "both", include_seen)
        return means | evaluate_lists.evaluate(matrix, self.catalogue, self.seen, request, wanted, runner)

    def outliers(self, data: Any = None, threshold: float = 5.0, *, client: Any = None, **options: Any) -> pd.DataFrame:
        """The observations that lie over `threshold` deviations of the noise from their predictions, furthest first.

        The frame has row, column, value, prediction and deviations. `data` is by default what was just fitted, and
        `options` are those of `ingest`. A pair with an unknown id is never listed.
        """
        self.matrix.check_has_values("outliers")
        if data is None and self.seen.fitted is None:
            raise InputError("A loaded model holds no observations. Give the data in which to look for outliers.")
        data = self.seen.fitted.data if data is None and self.seen.fitted else data
        runner = self._runner(client, data)
        return pd.DataFrame(outlying.find(self.matrix, data, threshold, self.settings["mean_weight"], options, runner))

    def recommend(
        self, rows: Any = None, n: int = 10, seen: Any = None, *, by: str = "both", include_seen: bool = False,
        allow: Any = None, exclude: Any = None, client: Any = None,
    ) -> pd.DataFrame:  # fmt: skip
        """Each row's `n` best columns, as a frame of row, column, score, rank, and unless they are clicks, prediction.

        Parameters
        ----------
        rows
            An id or ids; by default every row.
        seen
            The rows' entries, which tell what each would choose and are left out: by default what was just fitted.
            A loaded model holds no observations, so it needs them here. With False no row has seen anything, and
            choices go by popularity alone.
        by
            "both" scores by the chance that the row would choose the column and like it, and "choice" by the first
            alone. "rating" goes by the latent score, but puts columns with almost no entries last.
        include_seen
            List what a row has seen too, as for things that are bought again.
        allow, exclude
            Ids of the only columns to consider, and of columns to pass over.
        """
        wishes = {"by": by, "include_seen": include_seen, "allow": allow, "exclude": exclude}
        frames = [pd.DataFrame(x, copy=False) for x in self.recommend_batches(rows, n, seen, client=client, **wishes)]
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_batches(
        self, rows: Any = None, n: int = 10, seen: Any = None, *, client: Any = None, **wishes: Any
    ) -> Iterator[dict[str, Array]]:
        """As `recommend`, in bounded memory: the same columns as arrays, for some rows at a time."""
        request, runner, matrix = Request(rows, n, seen, **wishes), self._runner(client, seen), self.matrix
        return (
            batch | {"row": matrix.rows.as_given(batch["row"]), "column": matrix.columns.as_given(batch["column"])}
            for batch in recommending.recommend(matrix, self.catalogue, self.seen, request, runner, results.as_it_is)
        )

    def write_recommendations(
        self, path: Location | None, rows: Any = None, n: int = 10, seen: Any = None, *,
        client: Any = None, force: bool = False, **wishes: Any,
    ) -> None:  # fmt: skip
        """Write `recommend_batches` to a file or a folder, as `write_predictions` does."""
        request, runner = Request(rows, n, seen, **wishes), self._runner(client, seen)
        batches = partial(recommending.recommend, self.matrix, self.catalogue, self.seen, request, runner)
        results.write(batches, path, runner, force, self._inputs(seen))

    def choice_vectors(self, rows: Any = None, seen: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """For a vector index: these rows' and all columns', by id. Their dot product is the score of by="choice".

        A row's vector can give away what it has seen, so keep it as private as that.
        """
        self.matrix.check_shares_a_scale("choice_vectors")
        names, histories = recommending.choice_vectors(self.matrix, self.catalogue, self.seen, rows, seen)
        return (
            pd.DataFrame(histories, pd.Index(self.matrix.rows.as_given(names), name="row")),
            pd.DataFrame(self.catalogue.choosing.vectors, pd.Index(self.column_ids, name="column")),
        )

    def similar(self, ids: Any, n: int = 10, *, axis: str = "columns") -> pd.DataFrame:
        """The `n` nearest columns, or rows, by the cosine of their factors: id, neighbour, similarity and rank.

        For clicks, columns are near if the same rows choose them.
        """
        found = recommending.similar(self.matrix, self.catalogue, ids, n, axis)
        as_given = getattr(self.matrix, axis).as_given
        return pd.DataFrame(found | {name: as_given(found[name]) for name in ("id", "neighbour")})

    def fold_in(
        self, data: Any = None, *, row_features: Any = None, column_features: Any = None, **options: Any
    ) -> Model:
        """A model that also knows the new rows and columns in `data` or the features, and shares this one's arrays.

        A new row is fitted to its entries in known columns, and a new column to its entries in known rows. Known
        ones do not change, and a warning tells how many entries were of no use. Weights are on the scale of the
        training data's.
        """
        described = Descriptions.read(self.matrix, row_features, column_features)
        if data is None and any(described):
            return extended(self, self.matrix, described, self.seen, None)
        pieces = [] if data is None else list(readers.stream(data, self.matrix.reading(options), Runner()))
        if not sum(piece.size for piece in pieces):
            raise InputError("There are no observations to fold in.")
        triples = join(pieces)
        matrix = folding.extend(self.matrix, triples, described, self.settings["mean_weight"])
        return extended(
            self, matrix, described, self.seen.including(Folded(triples)), partial(folding.choosers, triples)
        )

    def update(
        self, data: Any, *, row_features: Any = None, column_features: Any = None, threads: int | None = None,
        client: Any = None, **options: Any,
    ) -> Model:  # fmt: skip
        """A model in which known ids have also learned from `data`, and new ones are added. It needs no old data.

        Give each entry once: a model cannot tell which it has met, so it would count them again. Features serve the
        ids that have no entries so far. The rest is as for `fit`.
        """
        updating.check_can_update(self.matrix)
        described, runner = (
            Descriptions.read(self.matrix, row_features, column_features),
            choose_runner(threads, client),
        )
        new = updating.read(self.matrix, data, options, runner)
        runner = choose_runner(threads, client, work=lambda: COPYING * len(new))
        check_cluster(runner, *readers.stores_in(new))
        with serial_blas():
            matrix = updating.update(self.matrix, new, described, self.settings["mean_weight"], runner)
        settings = self.settings | {"updates": [*self.settings.get("updates", []), len(new)]}
        noted = replace(self, description=self.description._replace(settings=settings))
        return extended(noted, matrix, described, self.seen.including(Seen(new)), partial(updating.choosers, new))

    def save(self, path: Location, *, force: bool = False) -> None:
        """Write the model to a Zarr group. With `force`, replace an older model there."""
        groups.check_target(path, "model", force)
        _ = self.catalogue.tastes  # They may still lie in the model that is to be replaced.
        if groups.is_published(url := locations.locate(path)):
            replaced = groups.Stored.open(url).generation
            for array in self.matrix.stored_arrays:
                if array.folder.endswith(replaced):
                    array.move_aside()
        schema.write(path, *self._flattened(), force)

    def _flattened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        (rows, columns), matrix = (self.matrix.rows, self.matrix.columns), self.matrix
        values, meta = schema.flatten(
            rows.tall_ids, columns.tall_ids, matrix.factors, matrix.levels, self.description, self.catalogue.tastes
        )
        return values, meta | {"mixed_ids": [rows.is_mixed, columns.is_mixed]}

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

    def __copy__(self) -> Model:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        """Its arrays cannot be changed, so a copy shares them, and still knows what was seen."""
        return replace(self, description=deepcopy(self.description))


def extended(
    model: Model, matrix: CompletedMatrix, described: Descriptions, seen: SeenSoFar, choosers: Choosers | None
) -> Model:
    """With a matrix that was made from its own, and with the ids that have only features."""
    matrix = described.applied_to(matrix)
    return Model(matrix, model.description, model.catalogue.after(matrix, described.columns, seen, choosers), seen)


def load(path: Location, *, in_memory: bool = False) -> Model:
    """Open a model that `Model.save` wrote.

    The factors of a side with over a million or so ids are read as they are needed, so the model must stay where it
    is while it is in use. With `in_memory` all is read now, which makes single answers quicker.
    """
    return Model.of(schema.read(path, in_memory))


def _unpickle(values: dict[str, Any], meta: dict[str, Any]) -> Model:
    return Model.of(schema.restore(Source(values), meta))
