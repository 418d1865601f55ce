"""Recommendations and neighbours, in the user's ids."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.ingestion.pipeline import without_options
from qmc_dask.kernels import best
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .axes import Axis
from .catalogue import Catalogue
from .matrix import CompletedMatrix, Entries
from .ranking import Order
from .results import Deliver
from .seen import BITS, SeenRows, SeenSoFar, Source, as_bits, row_batches, slices, sources_in

RESULTS, BATCHES = 2**18, 64  # In one task, at most.
CHECKED = 10_000  # Up to so many rows, a warning tells if none of them has seen anything.
ON_CLUSTER = 4  # The factor on both where tasks cost more.


class Request(NamedTuple):
    """See `Model.recommend`."""

    rows: Any = None
    n: int = 10
    seen: Any = None
    by: str = "both"
    include_seen: bool = False
    allow: Any = None
    exclude: Any = None


class Search(NamedTuple):
    """What every task needs, to find its rows' best columns."""

    matrix: CompletedMatrix
    order: Order
    n: int
    places: list[Array]  # For each source of what was seen, the model's place for each of its columns.
    barred: Array  # The bits of the columns that no row is given.
    include_seen: bool

    @classmethod
    def of(cls, matrix: CompletedMatrix, catalogue: Catalogue, request: Request, sources: tuple[Source, ...]) -> Search:
        columns = matrix.columns
        n, barred = _length(request.n, columns), best.packed(_barred(columns, request.allow, request.exclude))
        places = [source.places(columns) for source in sources]
        return cls(matrix, catalogue.order(request.by), n, places, barred, request.include_seen)

    def batches(self, positions: Array, seen: list[SeenRows]) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Which of the rows, the bits of what is left out for them, and their best scores and columns."""
        means, width = self.matrix.rows.lines("means", positions), len(self.matrix.columns)
        marks = [rows.marker(places) for rows, places in zip(seen, self.places, strict=True)]
        for some in row_batches(len(positions), width):
            bits = as_bits(marks, some, len(means[some]), width)
            hidden = np.tile(self.barred, (len(bits), 1)) if self.include_seen else bits | self.barred
            yield some, hidden, *self.order.best(means[some], bits, hidden, self.n)

    def tasks(self, n_rows: int, runner: Runner) -> Iterator[slice]:
        most = min(BATCHES * BITS // len(self.matrix.columns), RESULTS // self.n)
        return slices(
            n_rows, min(most * (ON_CLUSTER if runner.is_cluster else 1), max(64, -(-n_rows // runner.slots())))
        )


def recommend(
    matrix: CompletedMatrix, catalogue: Catalogue, so_far: SeenSoFar, request: Request, runner: Runner, deliver: Deliver
) -> Iterator[Any]:
    """The request is checked at once, and the work is done as batches are taken."""
    matrix.check_shares_a_scale("recommend")
    is_all = request.rows is None
    names = matrix.rows.tall_ids if is_all else _names(request.rows)
    found = np.empty(0, int) if is_all else matrix.rows.find(ids.from_array(names))
    checked = names[: CHECKED + 1] if is_all else names  # The fitted rows come first, so those stand for all.
    sources = sources_of_seen(matrix, so_far, request.seen, checked, runner)
    search = Search.of(matrix, catalogue, request, sources)
    if matrix.has_values and (found < 0).any():
        warnings.warn(
            f"{(found < 0).sum():,} of these rows are unknown, so their ratings are the prior's. See fold_in.",
            stacklevel=4,
        )

    def job(some: slice) -> tuple[Any, ...]:
        own = ids.from_array(names[some])
        positions = range(len(names))[some] if is_all else found[some]
        return own, positions, [source.of(own, runner.is_cluster) for source in sources]

    return runner.each(_lists, map(job, search.tasks(len(names), runner)), search, deliver)


def _lists(search: Search, deliver: Deliver, names: ids.Ids, positions: Any, seen: list[SeenRows]) -> Any:
    matrix, positions = search.matrix, np.asarray(positions, int)
    scores, columns = join_rows([(scores, columns) for _, _, scores, columns in search.batches(positions, seen)])
    row, place = np.nonzero(columns >= 0)
    batch = {
        "row": ids.to_array(names)[row],
        "column": matrix.columns.ids[columns[row, place]],
        "score": scores[row, place],
        "rank": place + 1,
    }
    if matrix.has_values:
        batch["prediction"] = matrix.at(positions, row, columns[row, place]).compute(Entries.predictions)
    return deliver(batch)


def choice_vectors(
    matrix: CompletedMatrix, catalogue: Catalogue, so_far: SeenSoFar, rows: Any, seen: Any
) -> tuple[Array, Array]:
    """These rows' ids, and their histories."""
    names, choosing, width = matrix.rows.ids if rows is None else _names(rows), catalogue.choosing, len(matrix.columns)
    sources = sources_of_seen(matrix, so_far, seen, names, Runner())

    def histories(some: slice) -> Array:
        marks = [x.of(ids.from_array(names[some]), False).marker(x.places(matrix.columns)) for x in sources]
        return choosing.histories(as_bits(marks, slice(None), len(names[some]), width))[:, : choosing.lanes]

    return names, np.concatenate(list(map(histories, row_batches(len(names), width))))


def similar(matrix: CompletedMatrix, catalogue: Catalogue, wanted: Any, n: int, side: str) -> dict[str, Array]:
    if side not in ("rows", "columns"):
        raise InputError(f"axis must be 'rows' or 'columns', not {side!r}.")
    axis, names = matrix.rows if side == "rows" else matrix.columns, _names(wanted)
    positions, n = axis.find(ids.from_array(names)), _length(n, axis)
    if (positions < 0).any():
        raise InputError(f"{names[positions < 0][0]} is not among the model's {side}.")
    if side == "columns" and not matrix.has_values and catalogue.tastes.vectors.size:
        vectors = catalogue.tastes.vectors
    else:
        matrix.check_has_values(f"Finding similar {side}")
        vectors = axis.whole.means[:-1, : matrix.base.rank]
    units = (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)).astype(np.float32)
    panels, padding = best.Panels.of(units), best.packed(np.zeros(len(axis), bool))

    def batch(some: slice) -> dict[str, Array]:
        own = positions[some]
        hidden = np.tile(padding, (len(own), 1))
        hidden[np.arange(len(own)), own >> 3] |= (1 << (own & 7)).astype(np.uint8)
        cosines, found = panels.best(pad(units[own], np.float32), n, hidden)
        row, place = np.nonzero(found >= 0)
        return {
            "id": names[some][row],
            "neighbour": axis.ids[found[row, place]],
            "similarity": cosines[row, place].clip(-1, 1),
            "rank": place + 1,
        }

    batches = list(Runner().each(batch, ((some,) for some in row_batches(len(names), len(axis)))))
    return {name: np.concatenate([part[name] for part in batches]) for name in batches[0]}


def sources_of_seen(
    matrix: CompletedMatrix, so_far: SeenSoFar, seen: Any, names: Array, runner: Runner
) -> tuple[Source, ...]:
    """For the rows with these ids, given the user's `seen`."""
    if seen is False:
        return ()
    some = ids.from_array(names)
    positions = matrix.rows.find(some)
    were_fitted = ((positions >= 0) & (positions < len(matrix.rows.root))).any()
    if seen is None and were_fitted and not so_far.fitted:
        raise InputError(
            "A saved model holds no observations, so it cannot tell what each row has seen. Give the data as seen= "
            "(DATA for recommend, --seen for evaluate), or seen=False (--include-seen) to go without."
        )
    if seen is None:
        return so_far.sources
    with without_options():
        given = sources_in(seen, not matrix.has_values, runner)
    for source in given:
        lacks_rows = were_fitted and len(names) <= CHECKED and not source.has_any(some)
        if lacks_rows or np.mean(source.places(matrix.columns) < 0) > 0.9:
            warnings.warn(
                f"The data given as seen has {'none of these rows' if lacks_rows else 'hardly any known column'}, so "
                "the lists go by popularity and may repeat what was seen. Are the ids written differently?",
                stacklevel=5,
            )
    return *given, *so_far.later


def _names(given: Any) -> Array:
    coded = ids.code_ids(given)
    return ids.to_array(coded.distinct)[coded.codes]


def _length(n: int, axis: Axis) -> int:
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n must be at least 1, and whole, not {n!r}.")
    return min(int(n), len(axis))


def _barred(columns: Axis, allow: Any, exclude: Any) -> Array:
    barred = np.full(len(columns) + 1, allow is not None)  # The last place takes the unknown ids.
    for name, given, verdict in [("allow", allow, False), ("exclude", exclude, True)]:
        if given is not None:
            found = columns.find(ids.from_array(_names(given)))
            barred[found] = verdict
            if 2 * (unknown := np.count_nonzero(found < 0)) > len(found):
                warnings.warn(
                    f"{unknown:,} of the {len(found):,} ids to {name} are not the model's columns.", stacklevel=5
                )
    return barred[:-1]
