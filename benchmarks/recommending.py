"""Lists against EASE and implicit's ALS, clicks, new columns with features against cmfrec, and updates."""

import itertools
import tempfile
import warnings
from functools import partial

import click
import numpy as np
import pandas as pd
import scipy.sparse as sp

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.model.delivery import Destination

from .biases import bias_rmse
from .harness import (
    data_option,
    median_time,
    netflix_shaped,
    out_option,
    peers_at,
    peers_option,
    read_split,
    report,
    timed,
)

SETS = ["ml-100k", "ml-1m", "ml-latest-small", "insteval", "epinions"]
DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
ALS = [(rank, *pair) for rank in (32, 64, 128) for pair in [(0.05, 1), (10, 2), (30, 4), (60, 8)]]  # And l2 and alpha.
ALS_IF_SPARSE = [(128, 30, 10), (128, 100, 40), (128, 100, 100), (64, 30, 10)]


class Task:
    """A real set with its ids as indices. Lists should find the held-out ratings of 4 or more."""

    def __init__(self, data, name):
        parts = read_split(data, name)
        sides = {side: pd.Index(np.union1d(*(part[side] for part in parts))) for side in ("row", "column")}
        self.train, self.test = (x.assign(**{k: ids.get_indexer(x[k]) for k, ids in sides.items()}) for x in parts)
        shape = tuple(map(len, sides.values()))
        self.seen, self.held_out = (sp.csr_array((x.value, (x.row, x.column)), shape) for x in (self.train, self.test))
        self.rows, self.wanted = np.unique(self.test.row[self.test.value >= 4], return_counts=True)

    def judged(self, lists):
        values = self.held_out[np.repeat(self.rows, 10), np.ravel(lists)].reshape(-1, 10)
        ideal = DISCOUNTS.cumsum()[np.minimum(self.wanted, 10) - 1]
        return {
            "ndcg": np.mean((values >= 4) @ DISCOUNTS / ideal),
            "disliked": np.mean(values[values > 0] <= 2),
            "rated_once": np.mean(((self.seen != 0).sum(axis=0)[lists] == 1).any(axis=1)),
        }

    def of_model(self, model, **options):
        return self.judged(model.recommend(self.rows, **options)["column"].to_numpy().reshape(-1, 10))

    def of_scores(self, scores):
        scores = np.where(self.seen[self.rows].toarray() > 0, -np.inf, scores)
        return self.judged(np.argsort(-scores, axis=1)[:, :10])

    def ease(self):
        """Steck's method at its best, over three penalties and all entries or the liked ones."""
        found = []
        for least, penalty in itertools.product((0.5, 4), (50, 200, 800)):
            mask = (self.seen >= least).toarray().astype(np.float32)
            inverse = np.linalg.inv(mask.T @ mask + penalty * np.eye(mask.shape[1], dtype=np.float32))
            found.append(self.of_scores(-mask[self.rows] @ inverse / inverse.diagonal()))
        return max(found, key=lambda line: line["ndcg"])

    def als(self, peers):
        """At its best on these very entries."""
        peers.share(pairs=self.train[["row", "column"]].to_numpy(np.int32), shape=self.seen.shape, rows=self.rows)
        grid = ALS_IF_SPARSE if self.seen.shape[1] > 10**5 else ALS
        answers = (peers("implicit_als", rank=rank, l2=l2, alpha=alpha) for rank, l2, alpha in grid)
        found = [self.judged(np.array(x["lists"])) | {"seconds": x["seconds"]} for x in answers]
        return max(found, key=lambda line: line["ndcg"])


def with_features(seed, shape=(3000, 1200), share=0.05, rank=8, explained=0.7):
    """Ratings from 1 to 5, and for each column three numbers and some tags that explain a share of its factors."""
    rng = np.random.default_rng(seed)
    numbers, tags = rng.standard_normal((shape[1], 3)), rng.random((shape[1], 15)) < 0.2
    signal = np.hstack([numbers, (tags - 0.2) / 0.4]) @ rng.standard_normal((18, rank + 1)) / 18**0.5
    columns = explained**0.5 * signal + (1 - explained) ** 0.5 * rng.standard_normal(signal.shape)
    rows, (i, j) = rng.standard_normal((shape[0], rank + 1)), np.nonzero(rng.random(shape) < share)
    scores = (rows[i, 1:] * columns[j, 1:]).sum(axis=1) / rank**0.5 + 0.5 * (rows[i, 0] + columns[j, 0])
    values = 1 + np.searchsorted([-2.2, -1.2, 0, 1.3], scores + rng.standard_normal(len(i)))
    genres = ["|".join(f"genre{k}" for k in np.flatnonzero(line)) for line in tags]
    features = pd.DataFrame(numbers, columns=["year", "length", "budget"]).assign(genres=genres)
    return pd.DataFrame({"row": i, "column": j, "value": values}), features


def _as_numbers(features):
    numbers = features.select_dtypes("number")
    numbers = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    return pd.concat([numbers, features["genres"].str.get_dummies("|")], axis=1)


@click.group(help=__doc__)
def main():
    warnings.simplefilter("ignore")


@main.command()
@data_option
@peers_option
@out_option
def lists(data, peers, out):
    """NDCG at 10 with defaults, with the ratings and without them; and the seconds that tastes add to a fit."""
    lines, of_clicks = [], []
    for name in SETS:
        task = Task(data, name)
        qmc_dask.fit(task.train, solver="variational").recommend(0)
        fitting, model = timed(qmc_dask.fit, task.train)
        learning, _ = timed(getattr, model.catalogue, "tastes")
        with peers_at(peers) as rivals:
            als = task.als(rivals)
        rival, own, by_rating = (
            als if name == "epinions" else task.ease(),
            task.of_model(model),
            task.of_model(model, by="rating"),
        )
        line = {"data": name} | own | {"rival": rival["ndcg"], "ratio": own["ndcg"] / rival["ndcg"]}
        line |= {
            "rival_disliked": rival["disliked"],
            "by_rating": by_rating["ndcg"],
            "its_rated_once": by_rating["rated_once"],
        }
        popular = model.evaluate(task.test, top=10, relevant=4)["baseline_ndcg"]
        lines.append(line | {"popular": popular, "fit_s": fitting, "tastes_s": learning})

        pairs = task.train.row.to_numpy(), task.train.column.to_numpy()
        seconds = median_time(lambda pairs=pairs: qmc_dask.fit(pairs).catalogue.tastes, 3)
        line = {"data": name, "ndcg": task.of_model(qmc_dask.fit(pairs))["ndcg"], "als": als["ndcg"]}
        of_clicks.append(line | {"seconds": seconds, "als_s": als["seconds"], "times_faster": als["seconds"] / seconds})
    report(out, "recommending-lists", lines)
    report(out, "recommending-clicks", of_clicks)


@main.command()
@click.option("--size", type=click.Choice([10**7, 10**8]), default=10**8, show_default=True)
@out_option
def cost(size, out):
    """What tastes add to a default fit of Netflix-shaped ratings from a store."""
    qmc_dask.fit(netflix_shaped(10**6).data).recommend(0)
    with tempfile.TemporaryDirectory() as folder:
        data = netflix_shaped(size, f"{folder}/data").data
        fits = [timed(qmc_dask.fit, data, path=Destination(None, recommends=x)) for x in (False, True)]
    # The iterations are the same in both, so leaving them out removes most of the noise.
    without, whole = (seconds - model.history[-1]["seconds"] for seconds, model in fits)
    line = {"fit_s": fits[1][0] - (whole - without), "tastes_s": whole - without}
    report(out, "recommending-cost", [line | {"added": line["tastes_s"] / line["fit_s"]}])


@main.command()
@out_option
def random(out):
    """Where rows meet columns at random: the mean true score of the listed entries, and NDCG."""
    lines = []
    for shape, share in [((300, 200), 0.3), ((3000, 1000), 0.05), ((1000, 5000), 0.02)]:
        data, (left, right) = synthetic.quantized(*shape, rank=5, p=share)
        train, test = data.split(0.2)
        model = qmc_dask.fit(train)
        for by in ("both", "rating"):
            top = model.recommend(by=by)
            score = np.einsum("ek,ek->", left[top["row"]], right[top["column"]]) / len(top)
            found = model.evaluate(test, top=10, by=by)
            lines.append({"shape": shape, "by": by, "true_score": score, "ndcg": found["ndcg"], "se": found["ndcg_se"]})
    report(out, "recommending-random", lines)


@main.command()
@data_option
@click.option("--movies", type=click.Path(exists=True), help="MovieLens's movies.csv, for the ids of ml-latest-small.")
@peers_option
@out_option
def features(data, movies, peers, out):
    """RMSE on a fifth of the columns, which are withheld whole, and on a tenth of the other entries."""
    sets = {f"generated, seed {seed}": with_features(seed) for seed in range(3)}
    films = pd.read_csv(movies, index_col=0) if movies else None
    for name in ("ml-100k", "ml-1m", "ml-latest-small", "insteval"):
        sets[name] = pd.concat(read_split(data, name), ignore_index=True), None
    if films is not None:
        years = films["title"].str.extract(r"\((\d{4})\)\s*$")[0].astype(float)
        sets["ml-latest-small"] = sets["ml-latest-small"][0], pd.DataFrame({"year": years, "genres": films["genres"]})
    lines = []
    for name, (frame, known) in sets.items():
        rng, ids = np.random.default_rng(0), np.unique(frame.column)
        is_new = frame.column.isin(rng.choice(ids, len(ids) // 5, replace=False))
        is_old = ~is_new & (rng.random(len(frame)) < 0.1)
        train, tests = frame[~is_new & ~is_old], {"withheld": frame[is_new], "others": frame[is_old]}
        useless = with_features(9, (1, len(ids)))[1].set_axis(ids)
        kinds = {"none": None, "useless": useless} | ({} if known is None else {"informative": known})
        models = {kind: qmc_dask.fit(train, column_features=given) for kind, given in kinds.items()}
        for part, test in tests.items():
            line = {"data": name, "entries": part, "biases": bias_rmse(train, test)}
            line |= {kind: model.evaluate(test)["rmse"] for kind, model in models.items()}
            lines.append(line if known is None else line | {"cmfrec": _cmfrec(peers, train, test, known)})
    report(out, "recommending-features", lines)


def _cmfrec(python, train, test, known):
    """At its best on these very entries. Columns with no entries come last, as it wants them."""
    rows, old = pd.Index(np.unique(train.row)), pd.Index(np.unique(train.column))
    columns, test = old.append(pd.Index(np.setdiff1d(test.column, old))), test[test.row.isin(rows)]
    indices = [np.column_stack([rows.get_indexer(x.row), columns.get_indexer(x.column)]) for x in (train, test)]
    with peers_at(python) as peers:
        peers.share(
            triples=np.column_stack([indices[0], train.value]),
            test_pairs=indices[1],
            test_values=test.value,
            shape=(len(rows), len(old)),
            mean=train.value.mean(),
            features=_as_numbers(known).reindex(columns).fillna(0).to_numpy(np.float32),
        )
        grid = itertools.product((10, 30), (3, 10, 30), (0.3, 3, 30))
        return min(peers("cmfrec_with_features", rank=k, l2=l2, weight=w)["rmse"] for k, l2, w in grid)


@main.command()
@data_option
@click.option("--size", type=click.Choice([10**7, 10**8]), default=10**8, show_default=True)
@out_option
def update(data, size, out):
    """A quarter more ratings, by `update` and by a new fit: means over five draws, or one from generated stores."""
    lines = []
    for name in SETS:
        whole, test = read_split(data, name)
        parts = (whole.sample(frac=0.2, random_state=seed) for seed in range(5))
        lines.append({"data": name} | _updates(whole, [(whole.drop(new.index), new) for new in parts], test))
    with tempfile.TemporaryDirectory() as folder:
        whole, test = netflix_shaped(size).data.split(0.02, paths=(f"{folder}/all", f"{folder}/test"))
        parts = whole.split(0.2, seed=1, paths=(f"{folder}/old", f"{folder}/new"))
        lines.append({"data": "generated"} | _updates(whole, [parts], test))
    report(out, "recommending-update", lines)


def _updates(whole, parts, test):
    found = []
    for old, new in parts:
        model = qmc_dask.fit(old)
        seconds = median_time(partial(model.update, new), 3)
        found.append([model.evaluate(test)["rmse"], model.update(new).evaluate(test)["rmse"], seconds])
    (before, updated, seconds), (refitting, refitted) = np.mean(found, axis=0), timed(qmc_dask.fit, whole)
    line = {"before": before, "updated": updated, "refitted": (best := refitted.evaluate(test)["rmse"])}
    return line | {"share_of_gain": (before - updated) / (before - best), "seconds": seconds, "refit_s": refitting}


if __name__ == "__main__":
    main()
