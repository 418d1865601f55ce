"""Recommendations, neighbours and ranking metrics, in the user's ids."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.triples import Triples, join
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pipeline import as_pattern, without_options
from qmc_dask.ingestion.values import code_values
from qmc_dask.kernels import dense
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .axes import Axis
from .matrix import CompletedMatrix
from .ranking import Folded, Seen, SeenRows, SeenSoFar, best_columns, gains, hidden_entries
from .results import Deliver

BITS = 2**26  # Entries in one batch of rows; each takes a bit, to say whether it is ruled out.
RESULTS, BATCHES = 2**18, 64  # In one task, at most.
ON_CLUSTER = 4  # The factor on both where tasks cost more.


class _Search(NamedTuple):
    """What every task needs, to find its rows' best columns."""

    matrix: CompletedMatrix
    n: int
    places: list[Array]  # For each source of what was seen, the model's place for each of its columns.
    barred: Array | None = None

    def batches(self, positions: Array, seen: list[SeenRows]) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Which of the rows, their bits, and their best scores and columns."""
        means, columns = self.matrix.rows.lines("means", positions), self.matrix.columns
        hiders = [rows.hider(places) for rows, places in zip(seen, self.places, strict=True)]
        for some in _slices(len(positions), BITS // len(columns)):
            hidden = hidden_entries(len(means[some]), len(columns), self.barred)
            for hide in hiders:
                hide(hidden, some)
            yield some, hidden, *best_columns(means[some], columns.panels, self.n, hidden)


def recommend(
    matrix: CompletedMatrix, so_far: SeenSoFar, rows: Any, n: int, seen: Any, allow: Any, exclude: Any,
    runner: Runner, deliver: Deliver,
) -> Iterator[Any]:  # fmt: skip
    """See `Model.recommend`. The request is checked at once, and the work is done as batches are taken."""
    matrix.check_shares_a_scale("recommend")
    names = matrix.rows.tall_ids if rows is None else _names(rows)
    # For the checks, the first row can stand for all.
    found = np.zeros(1, int) if rows is None else matrix.rows.find(ids.from_array(names))
    sources, n = _seen(matrix, so_far, seen, found, runner), _length(n, matrix.columns)
    if (found < 0).any():
        warnings.warn(
            f"{(found < 0).sum():,} of these rows are unknown, and get the prior's recommendations. See fold_in.",
            stacklevel=4,
        )
    barred = None if allow is None and exclude is None else _barred(matrix.columns, allow, exclude)

    def job(some: slice) -> tuple[Any, ...]:
        own = ids.from_array(names[some])
        positions = range(len(names))[some] if rows is None else found[some]
        return own, positions, [source.of(own, runner.is_cluster) for source in sources]

    search = _Search(matrix, n, [source.places(matrix.columns) for source in sources], barred)
    return runner.each(_lists, map(job, _tasks(len(names), matrix.columns, n, runner)), search, deliver)


def _lists(search: _Search, deliver: Deliver, names: ids.Ids, positions: Any, seen: list[SeenRows]) -> Any:
    scores, columns = join_rows(
        [(scores, columns) for _, _, scores, columns in search.batches(np.asarray(positions, int), seen)]
    )
    (row, place), base = np.nonzero(columns >= 0), search.matrix.base
    batch = {
        "row": ids.to_array(names)[row],
        "column": search.matrix.columns.ids[columns[row, place]],
        "score": base.link.in_users_units(scores[row, place] + base.offset),
        "rank": place + 1,
    }
    return deliver(batch)


def similar(matrix: CompletedMatrix, wanted: Any, n: int, side: str) -> dict[str, Array]:
    if side not in ("rows", "columns"):
        raise InputError(f"axis must be 'rows' or 'columns', not {side!r}.")
    axis, names = matrix.rows if side == "rows" else matrix.columns, _names(wanted)
    positions, n = axis.find(ids.from_array(names)), _length(n, axis)
    if (positions < 0).any():
        raise InputError(f"{names[positions < 0][0]} is not among the model's {side}.")
    means = axis.whole.means[:-1, : matrix.base.rank]
    units = pad(means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-30), np.float32)
    panels = dense.panels(units, matrix.base.rank)

    def batch(some: slice) -> dict[str, Array]:
        own = positions[some]
        hidden = hidden_entries(len(own), len(axis))
        hidden[np.arange(len(own)), own >> 3] |= (1 << (own & 7)).astype(np.uint8)
        cosines, found = best_columns(units[own], panels, n, hidden)
        row, place = np.nonzero(found >= 0)
        return {
            "id": names[some][row],
            "neighbour": axis.ids[found[row, place]],
            "similarity": cosines[row, place].clip(-1, 1),
            "rank": place + 1,
        }

    batches = list(Runner().each(batch, ((some,) for some in _slices(len(names), BITS // len(axis)))))
    return {name: np.concatenate([part[name] for part in batches]) for name in batches[0]}


def relevant_entries(
    matrix: CompletedMatrix, data: Any, options: dict[str, Any], relevant: Any, mean: float, runner: Runner
) -> Triples:
    """Those of `relevant` or more, in memory. By default, those above the middle of the levels, or else the mean."""
    levels, reading = matrix.levels, matrix.reading(options)
    if relevant is None:
        least = np.nextafter((levels.numbers[0] + levels.numbers[-1]) / 2 if levels else mean, np.inf)
    else:
        least = code_values([relevant], reading if levels.are_words else Options()).distinct[0]

    def high_enough(triples: Triples) -> Triples:
        return triples.where(triples.values.decoded() >= least).trimmed()

    triples = join(list(readers.stream(data, reading, runner, high_enough)))
    if not triples.size:
        raise InputError("No entry is high enough to count as relevant. Lower `relevant`.")
    return triples


def evaluate(
    matrix: CompletedMatrix, so_far: SeenSoFar, triples: Triples, n: int, seen: Any, runner: Runner
) -> dict[str, float]:
    """Mean NDCG and recall at n, over the rows that have one of these relevant entries."""
    table, wanted = ids.union([triples.rows.distinct]), Folded(triples)
    counts = np.bincount(ids.positions(triples.rows.distinct, table)[triples.rows.codes])
    positions = matrix.rows.find(table)
    sources, n = _seen(matrix, so_far, seen, positions, runner), _length(n, matrix.columns)

    def job(some: slice) -> tuple[Any, ...]:
        sought, *left_out = (source.of(table[some], runner.is_cluster) for source in (wanted, *sources))
        return positions[some], counts[some], sought, left_out

    search = _Search(matrix, n, [source.places(matrix.columns) for source in sources])
    jobs = map(job, _tasks(len(table), matrix.columns, n, runner))
    ndcg, recall, unreachable = np.sum(list(runner.each(_gains, jobs, search, wanted.places(matrix.columns))), axis=0)
    _check_held_out(int(unreachable), triples.size)
    return {"ndcg": float(ndcg / len(table)), "recall": float(recall / len(table))}


def _gains(
    search: _Search, places: Array, positions: Array, counts: Array, wanted: SeenRows, seen: list[SeenRows]
) -> Array:
    """Summed NDCG and recall, and how many of the wanted entries were left out of the lists."""
    mark, total = wanted.hider(places), np.zeros(3)
    for some, left_out, _, columns in search.batches(positions, seen):
        mark(sought := np.zeros_like(left_out), some)
        total += [*gains(columns, sought, counts[some]), np.bitwise_count(left_out & sought).sum()]
    return total


def _check_held_out(unreachable: int, sought: int) -> None:
    cause = (
        f"{unreachable:,} of the {sought:,} entries to find were fitted or given as seen, and lists leave those out."
    )
    if 2 * unreachable > sought:
        raise InputError(f"{cause} Evaluate on held-out data, or give seen=False (--include-seen).")
    if unreachable:
        warnings.warn(f"{cause} They count as missed.", stacklevel=4)


def _tasks(size: int, columns: Axis, n: int, runner: Runner) -> Iterator[slice]:
    most = min(BATCHES * BITS // len(columns), RESULTS // n) * (ON_CLUSTER if runner.is_cluster else 1)
    return _slices(size, min(most, max(64, -(-size // runner.slots()))))


def _slices(size: int, step: int) -> Iterator[slice]:
    """At least one, of at least one."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, max(size, 1), step))


def _names(given: Any) -> Array:
    coded = ids.code_ids(given)
    return ids.to_array(coded.distinct)[coded.codes]


def _length(n: int, axis: Axis) -> int:
    if n < 1:
        raise InputError(f"n must be at least 1, not {n}.")
    return min(n, len(axis))


def _barred(columns: Axis, allow: Any, exclude: Any) -> Array:
    barred = np.full(len(columns) + 1, allow is not None)  # The last place takes the unknown ids.
    for name, given, verdict in [("allow", allow, False), ("exclude", exclude, True)]:
        if given is not None:
            found = columns.find(ids.from_array(_names(given)))
            barred[found] = verdict
            if 2 * (unknown := np.count_nonzero(found < 0)) > len(found):
                warnings.warn(
                    f"{unknown:,} of the {len(found):,} ids to {name} are not the model's columns.", stacklevel=4
                )
    return barred[:-1]


def _seen(
    matrix: CompletedMatrix, so_far: SeenSoFar, seen: Any, positions: Array, runner: Runner
) -> tuple[Seen | Folded, ...]:
    if seen is False:
        return ()
    if seen is not None:
        with without_options():
            return Seen(as_pattern(seen, runner)), *so_far.folded
    if so_far.fitted:
        return so_far.fitted, *so_far.folded
    if ((positions >= 0) & (positions < len(matrix.rows.root))).any():
        raise InputError(
            "A saved model holds no observations, so it cannot tell what each row has seen. Give the data as "
            "seen= (DATA for recommend, --seen for evaluate), or seen=False (--include-seen) to leave nothing out."
        )
    return so_far.folded
