"""Recommendations, neighbours and ranking metrics, in the user's ids."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.pipeline import as_observations, without_options
from qmc_dask.ingestion.values import code_values, join
from qmc_dask.kernels import dense
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.runners import Runner

from .axes import Axis
from .ranking import Folded, Seen, best_columns, gains, hidden_entries

if TYPE_CHECKING:
    from .model import Model

BITS = 2**26  # Entries in one batch of rows; each takes a bit, to say whether it is ruled out.
RESULTS = 2**18


def recommend(model: "Model", rows: Any, n: int, seen: Any, allow: Any, exclude: Any) -> Iterator[dict[str, Array]]:
    """See `Model.recommend`. The request is checked at once, and the work is done as batches are taken."""
    names = model.row_ids if rows is None else _names(rows)
    positions = np.arange(len(names)) if rows is None else model.rows.find(ids.from_array(names))
    sources, n, link = _seen(model, seen, positions), _length(n, model.columns), model.base.link
    if (positions < 0).any():
        warnings.warn(
            f"{(positions < 0).sum():,} of these rows are unknown, and get the prior's recommendations. See fold_in.",
            stacklevel=4,
        )
    barred = None if allow is None and exclude is None else _barred(model.columns, allow, exclude)

    def batch(some: slice) -> dict[str, Array]:
        hidden = hidden_entries(ids.from_array(names[some]), model.columns, sources, barred)
        scores, columns = _best(model, positions[some], n, hidden)
        row, place = np.nonzero(columns >= 0)
        score = link.centre + link.unit * (scores[row, place].astype(float) + model.base.offset)
        return {
            "row": names[some][row],
            "column": model.column_ids[columns[row, place]],
            "score": score,
            "rank": place + 1,
        }

    return _in_batches(batch, len(names), model.columns, n)


def similar(model: "Model", wanted: Any, n: int, side: str) -> dict[str, Array]:
    if side not in ("rows", "columns"):
        raise InputError(f"axis must be 'rows' or 'columns', not {side!r}.")
    axis, names = model.rows if side == "rows" else model.columns, _names(wanted)
    positions, n = axis.find(ids.from_array(names)), _length(n, axis)
    if (positions < 0).any():
        raise InputError(f"{names[positions < 0][0]} is not among the model's {side}.")
    means = axis.whole.means[:-1, : model.rank]
    units = pad(means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-30), np.float32)
    panels = dense.panels(units, model.rank)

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


def evaluate(model: "Model", data: Any, n: int, seen: Any, relevant: Any, options: dict[str, Any]) -> dict[str, float]:
    """Mean NDCG and recall at n, over the rows that have a relevant entry. Those entries are held in memory."""
    reading = model.reading(**options)
    middle = model.mean if model.levels is None else (model.numbers[0] + model.numbers[-1]) / 2
    scale = reading if reading.declared.dtype == object else readers.Options()
    least = np.nextafter(middle, np.inf) if relevant is None else code_values([relevant], scale).distinct[0]

    def liked(triples: readers.Triples) -> readers.Triples:
        keep = triples.values.distinct[triples.values.codes] >= least
        rows, columns, values = (ids.Coded(side.codes[keep], side.distinct).trimmed() for side in triples[:3])
        return readers.Triples(rows, columns, values)

    triples = join(list(readers.stream(data, reading, Runner(), liked)))
    if not triples.size:
        raise InputError("No entry is high enough to count as relevant. Lower `relevant`.")
    table, wanted = ids.union([triples.rows.distinct]), Folded(triples)
    counts = np.bincount(ids.positions(triples.rows.distinct, table)[triples.rows.codes])
    positions = model.rows.find(table)
    sources, n = _seen(model, seen, positions), _length(n, model.columns)

    padding = hidden_entries(table[:1], model.columns, ())  # The bits past the last column are always set.

    def batch(some: slice) -> Array:
        left_out, sought = (hidden_entries(table[some], model.columns, entries) for entries in (sources, [wanted]))
        unreachable = np.bitwise_count(left_out & sought & ~padding).sum()
        _, columns = _best(model, positions[some], n, left_out)
        return np.append(gains(columns, sought, counts[some]), unreachable)

    ndcg, recall, unreachable = np.sum(list(_in_batches(batch, len(table), model.columns, n)), axis=0)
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


def _best(model: "Model", positions: Array, n: int, hidden: Array) -> tuple[Array, Array]:
    side, at = model.rows.view(positions)
    return best_columns(side.means[at], model.columns.panels, n, hidden)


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


def _seen(model: "Model", seen: Any, positions: Array) -> tuple[Seen | Folded, ...]:
    if seen is False:
        return ()
    if seen is not None:
        with without_options():
            data = as_observations(seen) if readers.is_stored(seen) else as_observations(seen, as_is=True, pairs=True)
        return Seen(data), *(source for source in model.seen if isinstance(source, Folded))
    if not model.knows_training and ((positions >= 0) & (positions < len(model.rows.root))).any():
        raise InputError(
            "A saved model holds no observations, so it cannot tell what each row has seen. Give the data as "
            "seen= (DATA for recommend, --seen for evaluate), or seen=False (--include-seen) to leave nothing out."
        )
    return model.seen
