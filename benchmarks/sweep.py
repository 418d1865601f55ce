"""Every feature beside its floor, on inputs that nothing was tuned to, through each interface."""

import re
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.parallel.clusters import local_cluster

from .harness import out_option, report, timed
from .tables import mixed_table

QUICK_GZIP = {"method": "gzip", "compresslevel": 1}


def inputs(scale):
    """Each is a frame and a rank, with about `scale` observations."""
    root = int(scale**0.5)

    def quantized(rows, columns, levels):
        return synthetic.quantized(rows, columns, 4, p=scale / rows / columns, levels=levels, seed=5).data.to_frame()

    skewed = synthetic.ratings(8 * root, 3 * root, scale, heavy_tails=True, seed=5).data.to_frame()
    return {
        "tall, 2 levels": (quantized(scale // 20, 100, 2), 3),
        "wide, 20 levels": (quantized(100, scale // 20, 20), 10),
        "nearly dense": (quantized(root + root // 10, root, 5), 20),
        "very sparse": (quantized(scale // 4, scale // 8, 5), 5),
        "skewed, text ids": (
            skewed.assign(row="user-" + skewed["row"].astype(str), column="item-" + skewed["column"].astype(str)),
            100,
        ),
    }


def best(function):
    """The quicker of two calls, since the first may have to load or compile kernels. A call may time itself."""
    runs = [timed(function) for _ in range(2)]
    return min(result if isinstance(result, float) else seconds for seconds, result in runs)


def readers(frame, folder):
    """Against the library call that merely parses the file."""
    wide, sheet = frame.pivot(index="row", columns="column", values="value"), frame[:20_000]
    matrix = scipy.sparse.coo_array((frame["value"], (frame["row"], frame["column"])))

    def separated(separator, path):
        path.write_text(frame.to_csv(index=False).replace(",", separator))

    cases = {  # How each file is written, and parsed.
        "a.csv": (partial(frame.to_csv, index=False), pd.read_csv),
        "a.csv.gz": (partial(frame.to_csv, index=False, compression=QUICK_GZIP), pd.read_csv),
        "a.dat": (partial(separated, "::"), partial(pd.read_csv, sep=":")),
        "a.txt": (partial(separated, "  "), partial(pd.read_csv, sep=r"\s+")),
        "a.parquet": (frame.to_parquet, pd.read_parquet),
        "a.xlsx": (partial(sheet.to_excel, index=False), partial(pd.read_excel, engine="calamine")),
        "a.mtx": (lambda p: scipy.io.mmwrite(p, matrix), lambda p: scipy.io.mmread(p).tocsr()),
        "a.npz": (lambda p: scipy.sparse.save_npz(p, matrix), lambda p: scipy.sparse.load_npz(p).tocsr()),
        "a.npy": (lambda p: np.save(p, wide.to_numpy()), lambda p: np.nonzero(np.isfinite(np.load(p)))),
        "wide.csv": (wide.to_csv, pd.read_csv),
        "wide, 100 lines.csv": (wide.T.to_csv, pd.read_csv),
        "wide.parquet": (wide.to_parquet, lambda p: np.nonzero(np.isfinite(pd.read_parquet(p).to_numpy()))),
    }
    for name, (write, parse) in cases.items():
        write(path := folder / name)
        yield f"read {name}", partial(qmc_dask.ingest, path, wide="wide" in name), partial(parse, path)
    quick = {"solver": "variational", "max_iter": 10}
    yield (
        "complete",
        lambda: qmc_dask.complete(folder / "wide.csv", folder / "out.csv", force=True, **quick),
        lambda: pd.read_csv(folder / "wide.csv").to_csv(folder / "out.csv"),
    )


def iteration(data, **options):
    """The mean time of the second and third iterations."""
    first, *_, last = qmc_dask.fit(data, max_iter=3, **options).history
    return (last["seconds"] - first["seconds"]) / 2


def solvers(data, frame, rank):
    """An iteration, against one pair of SciPy's sparse products, the least that a pass could do."""
    codes = [frame[side].factorize()[0] for side in ("row", "column")]
    matrix = scipy.sparse.csr_array((frame["value"].astype(float), codes))
    right = np.ones((matrix.shape[1], rank))

    def products():
        return matrix.T @ (matrix @ right)

    # The barrier visits every entry of the matrix, so it is left out where few are observed.
    barrier = [qmc_dask.LogBarrier(lam=0.1)] * (data.n_rows * data.n_columns < 10 * len(data) and rank < 100)
    for solver in ["variational", "gibbs", "rtrmc", "projected-gradient", *barrier]:
        for likelihood in ("probit", "logit", "gaussian"):
            call = partial(iteration, data, solver=solver, likelihood=likelihood, rank=rank)
            yield f"{getattr(solver, 'name', solver)} {likelihood}", call, products


def uses(data, frame, rank, folder):
    model, path = qmc_dask.fit(data, solver="variational", rank=rank, max_iter=3), folder / "model.zarr"
    left, right, some = model.row_factors, model.column_factors, model.row_ids[:2_000]
    new = frame[: len(frame) // 10].assign(row=lambda x: "new" + x["row"].astype(str))

    def gathered(pairs=frame):
        at = pd.Index(model.row_ids).get_indexer(pairs["row"]), pd.Index(model.column_ids).get_indexer(pairs["column"])
        return np.einsum("ij,ij->i", left[at[0]], right[at[1]])

    yield (
        "ingest a frame",
        lambda: qmc_dask.ingest(frame),
        lambda: scipy.sparse.csr_array((frame["value"], [frame[x].factorize()[0] for x in ("row", "column")])),
    )
    yield "split", data.split, lambda: frame[np.random.default_rng().random(len(frame)) < 0.9]
    yield "predict", lambda: model.predict(frame["row"], frame["column"]), gathered
    yield "evaluate", lambda: model.evaluate(frame), gathered
    yield (
        "recommend",
        lambda: model.recommend(some),
        lambda: [np.argpartition(rows @ right.T, -10) for rows in np.array_split(left[:2_000], 20)],
    )
    yield "fold in a tenth", lambda: model.fold_in(new), gathered
    yield "save", lambda: model.save(path, force=True), lambda: np.savez(folder / "a.npz", left, left, right, right)
    yield "load", lambda: qmc_dask.load(path), lambda: dict(np.load(folder / "a.npz"))
    yield "report", lambda: qmc_dask.write_report(model, folder / "a.html", frame, force=True), gathered


def later_inputs(frame, folder):
    """Files of each further kind, with about as many entries as the frame."""
    rng = np.random.default_rng(6)
    table = mixed_table(len(frame) // 25, 30, seed=6)
    table.mask(rng.random(table.shape) < 0.15).to_csv(folder / "table.csv", index=False)
    frame.to_csv(folder / "a.csv", index=False)
    frame[["row", "column"]].to_csv(folder / "clicks.csv", index=False)
    frame.assign(timestamp=10**9 + rng.integers(10**8, size=len(frame))).to_csv(folder / "timed.csv", index=False)
    frame.sample(frac=0.1, random_state=0).assign(value=3).to_csv(folder / "today.csv", index=False)
    middle = frame["value"] + rng.uniform(-1, 1, len(frame))
    frame.assign(lo=middle - 1, hi=middle + 1).drop(columns="value").to_csv(folder / "readings.csv", index=False)
    items = frame["column"].unique()
    features = {"item": items, "year": rng.integers(1950, 2030, len(items))}
    pd.DataFrame(features | {"tags": rng.choice(["a|b", "b", "c|d"], len(items))}).to_csv(folder / "f.csv", index=False)
    qmc_dask.fit(folder / "a.csv", solver="variational", path=folder / "base.zarr", force=True)


def later_features(folder, **where):
    """Each call reads its own file and takes no other option. On a cluster, `where` has the client."""
    fit, model = partial(qmc_dask.fit, **where), qmc_dask.load(folder / "base.zarr")
    return {
        "complete a table": partial(qmc_dask.complete, folder / "table.csv", folder / "o.csv", force=True, **where),
        "impute five": lambda: qmc_dask.write_imputations(
            folder / "table.csv", folder / "o.csv", 5, force=True, **where
        ),
        "fit intervals": partial(fit, folder / "readings.csv", lower="lo", upper="hi"),
        "fit clicks": partial(fit, folder / "clicks.csv", path=folder / "o.zarr", force=True),
        "fit with features": partial(fit, folder / "a.csv", column_features=folder / "f.csv"),
        "update by a tenth": partial(model.update, folder / "today.csv", **where),
        "split by time": lambda: qmc_dask.ingest(folder / "timed.csv", **where).split(by="time"),
    }


LATER_COMMANDS = {
    "complete a table": "complete table.csv -o o.csv",
    "impute five": "impute table.csv -n 5 -o o.csv",
    "fit intervals": "fit readings.csv o.zarr --lower lo --upper hi",
    "fit clicks": "fit clicks.csv o.zarr",
    "fit with features": "fit a.csv o.zarr --column-features f.csv",
    "update by a tenth": "update base.zarr today.csv o.zarr",
    "split by time": "split timed.csv t.zarr u.zarr --by time",
}


def later_groups(kind, frame, folder):
    """Against a default fit of as many plain ratings, through the same interface; on a cluster, against threads."""
    later_inputs(frame, folder)
    on_threads, plain = later_features(folder), partial(qmc_dask.fit, folder / "a.csv")
    yield "Python", kind, ((name, call, plain) for name, call in on_threads.items())
    plain = command(folder, "fit a.csv o.zarr --force")
    yield "command", kind, ((name, command(folder, f"{line} --force"), plain) for name, line in LATER_COMMANDS.items())
    with local_cluster(2) as client:
        yield (
            "cluster",
            kind,
            ((name, x, on_threads[name]) for name, x in later_features(folder, client=client).items()),
        )


def python(folder, *arguments):
    return lambda: subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


def command(folder, line):
    return python(folder, "-m", "qmc_dask", *line.split())


def commands(frame, folder):
    """Against a process that only imports our dependencies and parses the file."""
    frame.to_csv(folder / "a.csv", index=False)
    floor = python(folder, "-c", "import numba, dask, zarr, pyarrow, pandas; pandas.read_csv('a.csv')")
    data = qmc_dask.ingest(frame, folder / "d.zarr", force=True)
    data.split(paths=(folder / "t.zarr", folder / "u.zarr"), force=True)
    qmc_dask.fit(data, solver="variational", max_iter=3).save(folder / "m.zarr", force=True)
    frame[:1_000].assign(row="new").to_csv(folder / "new.csv", index=False)
    lines = {
        "ingest": "a.csv d.zarr --force",
        "info": "d.zarr",
        "split": "d.zarr t.zarr u.zarr --force",
        "fit": "d.zarr m.zarr --solver variational --max-iter 3 --force",
        "evaluate": "m.zarr a.csv",
        "predict": "m.zarr a.csv -o o.csv --force",
        "recommend": "m.zarr d.zarr -o o.csv --force",
        "recommend --fold-in": "new.csv m.zarr --row new",
        "report": "m.zarr u.zarr -o o.html --force",
    }
    for name, arguments in lines.items():
        yield name, command(folder, f"{name} {arguments}"), floor
    yield (
        "complete",
        command(folder, "complete wide.csv --solver variational --max-iter 10"),
        python(folder, "-c", "import numba, dask, zarr, pyarrow, pandas; print(pandas.read_csv('wide.csv').to_csv())"),
    )


def on_a_cluster(frame, folder):
    """Two worker processes, against the same call on two threads."""
    stored = qmc_dask.ingest(frame, folder / "c.zarr", force=True)
    calls = {"ingest": partial(qmc_dask.ingest, folder / "a.csv", folder / "e.zarr", force=True)}
    for solver in ("variational", "gibbs", "rtrmc", "projected-gradient"):
        calls[solver] = partial(iteration, stored, solver=solver, rank=10)

    def job():
        paths = Path(tempfile.mkdtemp(dir=folder))
        qmc_dask.submit(stored, paths / "m.zarr", job=paths / "job", solver="variational")
        assert qmc_dask.status(paths / "job", wait=True)["state"] == "done"

    with local_cluster(2) as client:
        for name, call in calls.items():
            yield name, partial(call, client=client), partial(call, threads=2)
        yield (
            "job",
            job,
            lambda: qmc_dask.fit(stored, solver="variational", threads=2).save(folder / "m.zarr", force=True),
        )


def groups(scale, folder):
    """Each is an interface, the kind of input, and its cases: a feature, our call and the floor's."""
    made = inputs(scale)
    yield "Python", "tall, 2 levels", readers(made["tall, 2 levels"][0], folder)
    for kind, (frame, rank) in made.items():
        data = qmc_dask.ingest(frame)
        yield "Python", kind, solvers(data, frame, rank)
        yield "Python", kind, uses(data, frame, rank, folder)
    yield "command", kind, commands(frame, folder)
    yield "cluster", kind, on_a_cluster(frame, folder)
    yield from later_groups(kind, frame, folder)


@click.command(help=__doc__)
@out_option
@click.option("--scale", "scales", multiple=True, default=[20_000, 2_000_000], help="Observations; may be repeated.")
@click.option("--only", default="", help="Only the features whose names match this regular expression.")
def main(out, scales, only):
    lines, floor_of = [], cache(best)
    with tempfile.TemporaryDirectory() as folder:
        for scale in scales:
            for interface, kind, cases in groups(scale, Path(folder)):
                about = {"size": scale, "interface": interface, "input": kind}
                lines += [
                    about | {"feature": feature, "seconds": best(ours), "floor": floor_of(floor)}
                    for feature, ours, floor in cases
                    if re.search(only, feature)
                ]
    report(out, "sweep", pd.DataFrame(lines).eval("ratio = seconds / floor"))


if __name__ == "__main__":
    main()
