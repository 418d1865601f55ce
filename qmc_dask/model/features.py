"""The features that the user gives of rows and of columns, as numbers beside their ids."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.features import Encoder
from qmc_dask.data.index import Index
from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, likeness_to_unknown
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.solvers.bayes.new_rows import NewRowPrior
from qmc_dask.store.manifests import Entry
lazy from qmc_dask.ingestion.features import read_features

from .axes import Axis
from .matrix import CompletedMatrix


class Described(NamedTuple):
    """Some ids of one side."""

    lookup: Index
    features: Array
    encoder: Encoder

    def of(self, names: Array) -> Array:
        """Zeros for those that have no line."""
        found = self.lookup.find(ids.from_array(names))
        return np.where(found[:, None] < 0, 0, self.features[found])


class Descriptions(NamedTuple):
    rows: Described | None = None
    columns: Described | None = None

    @classmethod
    def learn(cls, data: Observations, row_features: Any, column_features: Any) -> Descriptions:
        row_counts, column_counts = data.labels.orient(*data.tally.counts)
        return cls(
            _learned(row_features, "row", data.row_ids, row_counts),
            _learned(column_features, "column", data.column_ids, column_counts),
        )

    @classmethod
    def read(cls, matrix: CompletedMatrix, row_features: Any, column_features: Any) -> Descriptions:
        """As the model's own were read."""
        return cls(_read(row_features, "row", matrix.rows), _read(column_features, "column", matrix.columns))

    def of(self, data: Observations) -> tuple[Array | None, Array | None]:
        """For the longer side, and the shorter."""
        rows, columns = self.rows and self.rows.of(data.row_ids), self.columns and self.columns.of(data.column_ids)
        return data.labels.orient(rows, columns)

    def checksums(self, data: Observations) -> dict[str, Any]:
        """By which a checkpoint knows them."""
        return {"features": [None if x is None else Entry.of(x).crc32 for x in self.of(data)]} if any(self) else {}

    def noted_in(self, factors: Factors) -> Factors:
        rows, columns = (
            side._replace(prior=side.prior._replace(encoder=described.encoder)) if described else side
            for side, described in zip((factors.rows, factors.columns), self, strict=True)
        )
        return factors._replace(rows=rows, columns=columns)

    def applied_to(self, matrix: CompletedMatrix) -> CompletedMatrix:
        """With a line from its features for each of these ids that has no entries, be it known or not."""
        if not any(self):
            return matrix
        return matrix.with_axes(_applied(self.rows, matrix.rows), _applied(self.columns, matrix.columns))


def _learned(source: Any, role: str, names: Array, counts: Array) -> Described | None:
    if source is None:
        return None
    index = Index(names)
    table = read_features(source, role, partial(_count_known, index.find), None)
    found = index.find(table.ids)
    if not (weights := np.where(found < 0, 0, likeness_to_unknown(counts)[found])).any():
        raise InputError(
            f"No id in the {role} features is among the data's {role}s, such as {names[0]}. A frame is indexed by id, "
            "and a file has its ids first."
        )
    if not (encoder := Encoder.learn(table, weights)).features:
        raise InputError(f"The {role} features have no number that varies, and no word that some but not all share.")
    return Described(Index(ids.to_array(table.ids)), encoder.encode(table), encoder)


def _read(source: Any, role: str, axis: Axis) -> Described | None:
    if source is None:
        return None
    if not (encoder := axis.root.side.prior.encoder):
        raise InputError(f"The model was fitted without {role} features, so it cannot use any. Fit it with them.")
    table = read_features(source, role, partial(_count_known, axis.find), encoder)
    return Described(Index(ids.to_array(table.ids)), encoder.encode(table), encoder) if len(table.ids) else None


def _count_known(find: Callable[[ids.Ids], Array], wanted: ids.Ids) -> int:
    return int(np.count_nonzero(find(wanted) >= 0))


def _applied(described: Described | None, axis: Axis) -> Axis:
    if described is None:
        return axis
    positions = axis.find(ids.from_array(described.lookup.table))
    is_empty = axis.lines("counts", positions) == 0
    positions, side = positions[is_empty], axis.pick(positions[is_empty])
    if side.variances is not None:
        nothing = Block.of(0, np.zeros(len(positions) + 1, np.int64), np.empty(0, np.uint32), np.empty(0))
        prior = NewRowPrior.of(axis.root.side).posterior(nothing, None, described.features[is_empty])
        side.means[:-1], side.variances[:-1] = prior.means, prior.variances
    return axis.with_lines(described.lookup.table[is_empty], positions, side)
