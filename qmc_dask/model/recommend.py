"""Recommendations, neighbours and ranking metrics, in the user's ids."""

import warnings
from collections.abc import Iterator
from typing import Any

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
from qmc_dask.parallel.runners import Runner

from .axes import Axis
from .matrix import CompletedMatrix
from .ranking import Folded, Seen, SeenSoFar, best_columns, gains, hidden_entries

BITS = 2**26  # Entries in one batch of rows; each takes a bit, to say whether it is ruled out.
RESULTS = 2**18


def recommend(
    matrix: CompletedMatrix, so_far: SeenSoFar, rows: Any, n: int, seen: Any, allow: Any, exclude: Any
) -> Iterator[dict[str, Array]]:
    """See `Model.recommend`. The request is checked at once, and the work is done as batches are taken."""
    names = matrix.rows.ids if rows is None else _names(rows)
    positions = np.arange(len(names)) if rows is None else matrix.rows.find(ids.from_array(names))
    sources, n, link = _seen(matrix, so_far, seen, positions), _length(n, matrix.columns), matrix.base.link
    if (positions < 0).any():
        warnings.warn(
            f"{(positions < 0).sum():,} of these rows are unknown, and get the prior's recommendations. See fold_in.",
            stacklevel=4,
        )
    barred = None if allow is None and exclude is None else _barred(matrix.columns, allow, exclude)

    def batch(some: slice) -> dict[str, Array]:
        hidden = hidden_entries(ids.from_array(names[some]), matrix.columns, sources, barred)
        scores, columns = _best(matrix, positions[some], n, hidden)
        row, place = np.nonzero(columns >= 0)
        score = link.in_users_units(scores[row, place] + matrix.base.offset)
        return {
            "row": names[some][row],
            "column": matrix.columns.ids[columns[row, place]],
            "score": score,
            "rank": place + 1,
        }

    return _in_batches(batch, len(names), matrix.columns, n)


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
        hidden = hidden_entries(own, axis, ())
        hidden[np.arange(len(own)), own >> 3] |= (1 << (own & 7)).astype(np.uint8)
        cosines, found = best_columns(units[own], panels, n, hidden)
        row, place = np.nonzero(found >= 0)
        return {
            "id": names[some][row],
            "neighbour": axis.ids[found[row, place]],
            "similarity": cosines[row, place].clip(-1, 1),
            "rank": place + 1,
        }

    batches = list(_in_batches(batch, len(names), axis, n))
    return {name: np.concatenate([part[name] for part in batches]) for name in batches[0]}


def relevant_entries(
    matrix: CompletedMatrix, data: Any, options: dict[str, Any], relevant: Any, mean: float
) -> Triples:
    """Those of `relevant` or more, in memory. By default, those above the middle of the levels, or else the mean."""
    levels, reading = matrix.levels, matrix.reading(options)
    if relevant is None:
        least = np.nextafter((levels.numbers[0] + levels.numbers[-1]) / 2 if levels else mean, np.inf)
    else:
        least = code_values([relevant], reading if levels.are_words else Options()).distinct[0]

    def high_enough(triples: Triples) -> Triples:
        return triples.where(triples.values.decoded() >= least).trimmed()

    triples = join(list(readers.stream(data, reading, Runner(), high_enough)))
    if not triples.size:
        raise InputError("No entry is high enough to count as relevant. Lower `relevant`.")
    return triples


def evaluate(matrix: CompletedMatrix, so_far: SeenSoFar, triples: Triples, n: int, seen: Any) -> dict[str, float]:
    """Mean NDCG and recall at n, over the rows that have one of these relevant entries."""
    table, wanted = ids.union([triples.rows.distinct]), Folded(triples)
    counts = np.bincount(ids.positions(triples.rows.distinct, table)[triples.rows.codes])
    positions = matrix.rows.find(table)
    sources, n = _seen(matrix, so_far, seen, positions), _length(n, matrix.columns)

    padding = hidden_entries(table[:1], matrix.columns, ())  # The bits past the last column are always set.

    def batch(some: slice) -> Array:
        left_out, sought = (hidden_entries(table[some], matrix.columns, entries) for entries in (sources, [wanted]))
        unreachable = np.bitwise_count(left_out & sought & ~padding).sum()
        _, columns = _best(matrix, positions[some], n, left_out)
        return np.append(gains(columns, sought, counts[some]), unreachable)

    ndcg, recall, unreachable = np.sum(list(_in_batches(batch, len(table), matrix.columns, n)), axis=0)
    _check_held_out(int(unreachable), triples.size)
    return {"ndcg": float(ndcg / len(table)), "recall": float(recall / len(table))}


def _check_held_out(unreachable: int, sought: int) -> None:
    cause = (
        f"{unreachable:,} of the {sought:,} entries to find were fitted or given as seen, and lists leave those out."
    )
    if 2 * unreachable > sought:
        raise InputError(f"{cause} Evaluate on held-out data, or give seen=False (--include-seen).")
    if unreachable:
        warnings.warn(f"{cause} They count as missed.", stacklevel=4)


def _best(matrix: CompletedMatrix, positions: Array, n: int, hidden: Array) -> tuple[Array, Array]:
    side, at = matrix.rows.view(positions)
    return best_columns(side.means[at], matrix.columns.panels, n, hidden)


def _in_batches(work: Any, size: int, columns: Axis, n: int) -> Iterator[Any]:
    runner = Runner()
    step = max(1, min(BITS // len(columns), RESULTS // n, max(64, -(-size // runner.slots()))))
    return runner.each(work, ((slice(k, k + step),) for k in range(0, max(size, 1), step)))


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


def _seen(matrix: CompletedMatrix, so_far: SeenSoFar, seen: Any, positions: Array) -> tuple[Seen | Folded, ...]:
    if seen is False:
        return ()
    if seen is not None:
        with without_options():
            return Seen(as_pattern(seen)), *so_far.folded
    if so_far.fitted:
        return so_far.fitted, *so_far.folded
    if ((positions >= 0) & (positions < len(matrix.rows.root))).any():
        raise InputError(
            "A saved model holds no observations, so it cannot tell what each row has seen. Give the data as "
            "seen= (DATA for recommend, --seen for evaluate), or seen=False (--include-seen) to leave nothing out."
        )
    return so_far.folded
