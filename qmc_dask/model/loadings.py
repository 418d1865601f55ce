"""A model as a factor analysis: each column's score is its bias, plus its loadings times the row's factor scores.

Factor scores have mean 0 and variance 1, and are uncorrelated. A row's bias counts as a factor like any other. Each
column is divided by its own deviation, noise included, so a loading is a correlation.
"""

import numbers
from typing import NamedTuple

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.vectors import Array

from . import summaries

LEAST_EXPLAINED = 1.0  # Kaiser's rule: a factor must explain as much as one column has.
ROTATIONS, ROTATED = 200, 1e-9


class Analysis(NamedTuple):
    loadings: Array  # (columns, k)
    biases: Array  # (columns,)
    mean: Array  # (lanes,) Of the rows' factors.
    to_scores: Array  # (lanes, k)

    @classmethod
    def of(cls, factors: Factors, count: int | None, rotate: bool) -> Analysis:
        rows, link, lanes = summaries.moments(factors.rows, by_count=False), factors.link, slice(factors.lanes)
        mean, covariance = rows.mean[lanes], rows.covariance[lanes, lanes]
        variances, axes = np.linalg.eigh(covariance)
        is_used = variances > 1e-9 * variances[-1]
        deviations, axes = np.sqrt(variances[is_used]), axes[:, is_used]

        columns = np.asarray(factors.columns.means)[:-1, lanes].astype(float)
        raw, noise = columns @ axes * deviations, link.noise_deviation / np.asarray(factors.columns.scales)[:-1]
        totals = np.sqrt(np.square(raw).sum(axis=1) + noise**2)
        _, strengths, principal = np.linalg.svd(raw / totals[:, None], full_matrices=False)
        turn = principal[: _count(strengths**2, count)].T
        turn = turn @ _varimax(raw / totals[:, None] @ turn) if rotate else turn
        loadings = raw / totals[:, None] @ turn
        order = np.argsort(-np.square(loadings).sum(axis=0), kind="stable")
        arranged = np.diag(np.where(np.sum(loadings**3, axis=0) < 0, -1, 1))[:, order]
        biases = (columns @ mean + factors.offset + link.centre / link.unit) / totals
        return cls(loadings @ arranged, biases, mean, axes / deviations @ turn @ arranged)

    @property
    def names(self) -> list[str]:
        return [f"factor_{k + 1}" for k in range(self.loadings.shape[1])]

    def scores(self, rows: Side) -> Array:
        return (np.asarray(rows.means)[:-1, : len(self.mean)] - self.mean) @ self.to_scores


def _count(explained: Array, given: int | None) -> int:
    if given is None:
        least = np.maximum(LEAST_EXPLAINED, summaries.MATTERS * explained.cumsum() / np.arange(1, len(explained) + 1))
        return 1 + int(np.logical_and.accumulate(explained[1:] >= least[:-1]).sum())
    if not (isinstance(given, numbers.Integral) and 1 <= given <= len(explained)):
        raise InputError(f"factors must be a whole number from 1 to {len(explained)}, not {given!r}.")
    return given


def _varimax(loadings: Array) -> Array:
    """Kaiser's rotation, after which each factor has a few large loadings and many near zero. Columns count alike."""
    normalised = loadings / np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1e-12)
    rotation, criterion = np.eye(loadings.shape[1]), 0.0
    for _ in range(ROTATIONS):
        turned = normalised @ rotation
        left, values, right = np.linalg.svd(normalised.T @ (turned**3 - turned * np.square(turned).mean(axis=0)))
        rotation, gain, criterion = left @ right, values.sum() - criterion, values.sum()
        if gain <= ROTATED * criterion:
            break
    return rotation
