"""Mixed tables and readings as intervals: accuracy against missForest, pooled intervals, and a large table."""

import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats

import qmc_dask

from .harness import data_option, fresh, netflix_shaped, out_option, report, timed

WORDS = np.array(["north", "east", "south", "west"], object)


def mixed_table(height, width, seed=0, part=0, rank=8):
    """In each ten columns: five ordinal, two continuous, and one each that is a count, binary and unordered.

    The parts of one seed share their loadings. An unordered column has the greatest of four noisy scores.
    """
    loadings = np.random.default_rng(seed).standard_normal((width, len(WORDS), rank)) / np.arange(1, rank + 1) ** 0.5
    loadings *= 0.75 / np.linalg.norm(loadings, axis=2, keepdims=True)
    rng = np.random.default_rng([seed, part + 1])
    factors, columns = rng.standard_normal((height, rank)), {}
    for j, own in enumerate(loadings):
        scores = factors @ own[: len(WORDS) if j % 10 == 9 else 1].T
        scores += 0.66 * rng.standard_normal(scores.shape)
        z = scores[:, 0]
        match j % 10:
            case 5:
                columns[f"size{j}"] = 50 + 10 * z
            case 6:
                columns[f"income{j}"] = np.exp(0.6 * z)
            case 7:
                columns[f"visits{j}"] = rng.poisson(np.exp(1 + 0.8 * z))
            case 8:
                columns[f"owner{j}"] = np.array(["no", "yes"], object)[(z > 0.4) * 1]
            case 9:
                columns[f"region{j}"] = WORDS[scores.argmax(axis=1)]
            case _:
                columns[f"item{j}"] = 1 + np.searchsorted([-1.2, -0.5, 0.2, 1.0], z)
    return pd.DataFrame(columns)


def relative_error(whole, given, filled):
    """The mean over columns of the RMSE over the mean's, or for text of the mistakes over the mode's."""
    ratios = []
    for name in whole:
        hidden = given[name].isna() & whole[name].notna()
        true, found = whole[name][hidden], filled[name][hidden]
        if pd.api.types.is_numeric_dtype(true):
            ratios.append(np.sqrt(((true - found) ** 2).mean() / ((true - given[name].mean()) ** 2).mean()))
        else:
            ratios.append((true != found).sum() / (true != given[name].mode()[0]).sum())
    return float(np.mean(ratios))


def miss_forest(table, rounds=4):
    """Stekhoven and Bühlmann's method, on scikit-learn's forests."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    text = table.select_dtypes(exclude="number").columns
    filled = table.fillna({name: table[name].mode()[0] if name in text else table[name].mean() for name in table})
    order = [name for name, blanks in table.isna().sum().sort_values().items() if blanks]
    for name in order * rounds:
        blank, others = table[name].isna(), pd.get_dummies(filled.drop(columns=name)).astype(float)
        kind = RandomForestClassifier if name in text else RandomForestRegressor
        forest = kind(100, min_samples_leaf=5, max_features="sqrt", random_state=0)
        filled.loc[blank, name] = forest.fit(others[~blank], table[name][~blank]).predict(others[blank])
    return filled


def pooled(estimates, variances, freedom):
    """Rubin's rules, with Barnard and Rubin's degrees of freedom: the estimates, and their 95% margins."""
    n = len(estimates)
    between = (1 + 1 / n) * np.var(estimates, axis=0, ddof=1)
    total = np.mean(variances, axis=0) + between
    observed = (freedom + 1) / (freedom + 3) * freedom * (1 - between / total)
    return np.mean(estimates, axis=0), stats.t.ppf(
        0.975, 1 / ((between / total) ** 2 / (n - 1) + 1 / observed)
    ) * total**0.5


def slopes(numbers, pairs):
    """Of the first column of each pair on the second, with variances that allow for uneven noise."""
    y, x = (numbers[:, side] - numbers[:, side].mean(axis=0) for side in pairs.T)
    found = (x * y).sum(axis=0) / (x * x).sum(axis=0)
    return found, ((x * (y - found * x)) ** 2).sum(axis=0) / (x * x).sum(axis=0) ** 2


def hidden(table, mechanism, rng, share=0.3):
    """At random, blanks are likelier where one of the first three columns, which have none, is high."""
    chances = np.full(table.shape, share)
    if mechanism == "at random":
        causes = stats.zscore(table.iloc[:, :3].to_numpy(float))[:, np.arange(table.shape[1]) % 3]
        chances = 2 * share * stats.norm.cdf(causes) * (np.arange(table.shape[1]) >= 3)
    return table.mask(rng.random(table.shape) < chances)


def readings(kind, seed, shape=(300, 200), rank=3, share=0.3, noise=0.1):
    """A matrix of deviation 1, and a frame of intervals: single bits dithered over ±2, or the lowest third censored."""
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1])) / rank**0.5
    rows, columns = np.nonzero(rng.random(shape) < share)
    values = matrix[rows, columns] + noise * rng.standard_normal(len(rows))
    if kind == "dithered":
        limits = rng.uniform(-2, 2, len(rows))
        lower, upper = np.where(values > limits, limits, -np.inf), np.where(values > limits, np.inf, limits)
    else:
        limit = np.quantile(values, 1 / 3)
        lower, upper = np.where(values > limit, values, -np.inf), np.maximum(values, limit)
    return matrix, pd.DataFrame({"row": rows, "column": columns, "lo": lower, "hi": upper})


@click.group(help=__doc__)
def main():
    pass


@main.command()
@data_option
@out_option
def accuracy(data, out):
    """`complete` against missForest, on each NAME.csv in the folder's `tables` that has a NAME-hidden.csv."""
    lines = []
    qmc_dask.complete(hidden(mixed_table(200, 10), "completely", np.random.default_rng(0)))
    for path in sorted((data / "tables").glob("*-hidden.csv")):
        name = path.name.removesuffix("-hidden.csv")
        whole, given = pd.read_csv(path.with_name(f"{name}.csv")), pd.read_csv(path)
        (seconds, own), (theirs, forest) = timed(qmc_dask.complete, given, expected=True), timed(miss_forest, given)
        errors = [relative_error(whole, given, filled) for filled in (own, forest)]
        best = qmc_dask.complete(given)
        line = {"table": name, "error": errors[0], "forest": errors[1], "ratio": errors[0] / errors[1]}
        line |= {"seconds": seconds, "forest_seconds": theirs, "times_faster": theirs / seconds}
        lines.append(line | {"fills_were_seen": all(best[x].isin(given[x].dropna()).all() for x in given)})
    report(out, "tables-accuracy", lines)


@main.command()
@data_option
@click.option("--samples", default=40, show_default=True)
@click.option("--seed", default=0, show_default=True)
@out_option
def pooling(data, samples, seed, out):
    """Slopes of the 50 closest pairs of columns, in samples of 500 rows with 30% hidden, from 20 imputations."""
    bfi, lines = pd.read_csv(data / "bfi/bfi.csv").loc[:, "A1":"O5"].dropna(), []
    for name, population in [("bfi", bfi), ("mixed", mixed_table(200_000, 20, seed))]:

        def as_numbers(table, population=population):
            return pd.get_dummies(table.astype(dict.fromkeys(population.select_dtypes(exclude="number"), "category")))

        numbers = as_numbers(population).to_numpy(float)
        sources = pd.factorize(as_numbers(population).columns.str.partition("_").get_level_values(0))[0]
        closeness = np.tril(abs(np.corrcoef(numbers.T)) * (sources[:, None] != sources), -1)
        pairs = np.column_stack(np.unravel_index(np.argsort(-closeness, axis=None)[:50], closeness.shape))
        truth = slopes(numbers, pairs)[0]
        for mechanism in ("completely at random", "at random"):
            rng, found = np.random.default_rng(seed), {"nothing hidden": [], "impute": [], "complete": []}
            for sample in range(samples):
                whole = population.sample(500, replace=True, random_state=rng, ignore_index=True)
                given = hidden(whole, mechanism, rng)
                with warnings.catch_warnings(action="ignore"):
                    copies = [whole] * 2, qmc_dask.impute(given, 20, sample), [qmc_dask.complete(given)] * 2
                for results, tables in zip(found.values(), copies, strict=True):
                    each = [slopes(as_numbers(table).to_numpy(float), pairs) for table in tables]
                    results.append(pooled(*map(np.array, zip(*each, strict=True)), freedom=498))
            for method, results in found.items():
                estimates, margins = np.array(results).transpose(1, 0, 2)
                line = {"table": name, "missing": mechanism, "method": method}
                lines.append(
                    line | {"covered": np.mean(abs(estimates - truth) < margins), "slope": np.mean(estimates / truth)}
                )
    report(out, "tables-pooling", lines)


@main.command()
@click.option("--seeds", default=5, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@out_option
def intervals(seeds, first_seed, out):
    """Relative error, and the coverage of 90% intervals, at 300 × 200, rank 3, 30% observed and noise 0.1."""
    lines = []
    for kind in ("dithered", "censored"):
        for options in ({"solver": "auto"}, {"solver": "variational"}, {"solver": "rtrmc", "rank": 3}):
            found = []
            for seed in range(first_seed, first_seed + seeds):
                matrix, frame = readings(kind, seed)
                seconds, model = timed(qmc_dask.fit, frame, lower="lo", upper="hi", **options)
                pairs = np.indices(matrix.shape).reshape(2, -1)
                errors = model.latent(*pairs) - matrix.ravel()
                covered = np.nan if model.solver == "rtrmc" else np.mean(abs(errors) < 1.645 * model.latent_std(*pairs))
                found.append(
                    [np.linalg.norm(errors) / np.linalg.norm(matrix), covered, model.likelihood.sigma, seconds]
                )
            errors, covered, sigmas, seconds = np.transpose(found)
            line = {"readings": kind, "solver": model.solver, "error": errors.mean(), "worst": errors.max()}
            line |= {"least_covered": covered.min(), "most_covered": covered.max()}
            lines.append(line | {"sigma": sigmas.mean(), "seconds": np.median(seconds)})
    report(out, "tables-intervals", lines)


def _complete(folder):
    return {"seconds": timed(qmc_dask.complete, folder / "table.parquet", folder / "filled.parquet")[0]}


def _fit(folder):
    return {"seconds": timed(qmc_dask.fit, folder / "ratings.parquet")[0]}


@main.command()
@click.option("--rows", default=1_000_000, show_default=True)
@click.option("--columns", default=100, show_default=True)
@click.option("--ratings", type=click.Choice([10**6, 10**7, 10**8]), default=10**8, show_default=True)
@out_option
def large(rows, columns, ratings, out):
    """`complete` from Parquet to Parquet with a fifth hidden, beside a default fit of ratings from Parquet."""
    with tempfile.TemporaryDirectory() as name:
        folder, rng, step = Path(name), np.random.default_rng(0), min(rows, 50_000)
        parts = (hidden(mixed_table(step, columns, part=k), "completely", rng, 0.2) for k in range(rows // step))
        _write(parts, folder / "table.parquet")
        generated = netflix_shaped(ratings, folder / "ratings.zarr").data
        _write(map(pd.DataFrame, _triples(generated)), folder / "ratings.parquet")
        table, rated = fresh(_complete, folder), fresh(_fit, folder)
        given, filled = (
            next(pq.ParquetFile(folder / f"{x}.parquet").iter_batches(step)).to_pandas() for x in ("table", "filled")
        )
        table["error"] = relative_error(mixed_table(step, columns), given, filled)
    lines = [{"data": "table", "cells": rows * columns} | table, {"data": "ratings", "cells": ratings} | rated]
    report(out, "tables-large", [line | {"ns_per_cell": 1e9 * line["seconds"] / line["cells"]} for line in lines])


def _triples(data):
    for chunk in data.chunks:
        block = chunk.load()
        yield {"row": block.first + block.rows, "column": block.columns, "value": block.levels + 1}


def _write(frames, path):
    first = pa.table(next(frames))
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pa.table(frame))


if __name__ == "__main__":
    main()
