"""How well the lists find held-out entries, beside lists of what is most popular."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.triples import Triples, join
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.values import code_values
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .catalogue import Catalogue
from .matrix import CompletedMatrix
from .ranking import ByPopularity
from .recommend import Request, Search, sources_of_seen
from .seen import Folded, SeenRows, SeenSoFar, as_bits


class _Gains(NamedTuple):
    """Of each row's list."""

    ndcg: Array
    recall: Array
    unreachable: Array  # Entries to find that were left out of it.


def relevant_entries(
    matrix: CompletedMatrix, data: Any, options: dict[str, Any], relevant: Any, mean: float, runner: Runner
) -> Triples:
    """Those of `relevant` or more, in memory. By default, those above the middle of the levels, or else the mean."""
    levels, reading = matrix.levels, matrix.reading(options)
    if relevant is not None:
        matrix.check_has_values("--relevant")
        least = code_values([relevant], reading if levels.are_words else Options()).distinct[0]
    elif matrix.has_values:
        least = np.nextafter((levels.numbers[0] + levels.numbers[-1]) / 2 if levels else mean, np.inf)
    else:
        least = -np.inf

    def high_enough(triples: Triples) -> Triples:
        return triples.where(triples.values.decoded() >= least).trimmed()

    pieces = list(readers.stream(data, reading, runner, high_enough))
    if not sum(piece.size for piece in pieces):
        raise InputError("No entry is high enough to count as relevant. Lower `relevant`.")
    return join(pieces)


def evaluate(
    matrix: CompletedMatrix, catalogue: Catalogue, so_far: SeenSoFar, request: Request, triples: Triples, runner: Runner
) -> dict[str, float]:
    """Mean NDCG and recall, over the rows that have one of these relevant entries."""
    wanted = Folded(triples)
    table, counts = wanted.rows_and_counts
    positions = matrix.rows.find(table)
    sources = sources_of_seen(matrix, so_far, request.seen, ids.to_array(table), runner)
    search, places = Search.of(matrix, catalogue, request, sources), wanted.places(matrix.columns)

    def job(some: slice) -> tuple[Any, ...]:
        sought, *seen = (source.of(table[some], runner.is_cluster) for source in (wanted, *sources))
        return positions[some], counts[some], sought, seen

    own, popular = (
        join_rows(list(runner.each(_gains, map(job, search.tasks(len(table), runner)), x, places)))
        for x in (search, search._replace(order=ByPopularity.of(matrix)))
    )
    _check_held_out(int(own.unreachable.sum()), int(counts.sum()))
    means = {
        "ndcg": own.ndcg.mean(),
        "ndcg_se": own.ndcg.std() / np.sqrt(len(table)),
        "recall": own.recall.mean(),
        "baseline_ndcg": popular.ndcg.mean(),
        "baseline_recall": popular.recall.mean(),
    }
    is_known = matrix.rows.knows(positions)
    parts = {"ndcg_known": own.ndcg[is_known], "ndcg_unknown": own.ndcg[~is_known]}
    return {name: float(x) for name, x in (means | {name: x.mean() for name, x in parts.items() if len(x)}).items()}


def _gains(
    search: Search, places: Array, positions: Array, counts: Array, wanted: SeenRows, seen: list[SeenRows]
) -> _Gains:
    mark, discounts, found = wanted.marker(places), 1 / np.log2(np.arange(search.n) + 2), []
    for some, left_out, _, columns in search.batches(positions, seen):
        sought, safe = as_bits([mark], some, len(columns), len(search.matrix.columns)), np.maximum(columns, 0)
        hits = np.where(columns < 0, 0, np.take_along_axis(sought, safe >> 3, axis=1) >> (safe & 7) & 1)
        ideal = discounts.cumsum()[np.minimum(counts[some], search.n) - 1]
        unreachable = np.bitwise_count((left_out & sought).view(np.uint64)).sum(axis=1)
        found.append(_Gains(hits @ discounts / ideal, hits.sum(axis=1) / counts[some], unreachable))
    return join_rows(found)


def _check_held_out(unreachable: int, sought: int) -> None:
    cause = (
        f"{unreachable:,} of the {sought:,} entries to find were fitted or given as seen, and lists leave those out."
    )
    if 2 * unreachable > sought:
        raise InputError(f"{cause} Evaluate on held-out data, or give include_seen=True (--include-seen).")
    if unreachable:
        warnings.warn(f"{cause} They count as missed.", stacklevel=4)
