"""Every feature beside its floor, on inputs that nothing was tuned to, through each interface."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.clusters import local_cluster

from .harness import out_option, report, timed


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
    """The quicker of two calls, since the first may have to load or compile kernels."""
    return min(timed(function)[0] for _ in range(2))


def readers(frame, folder):
    """Against the library call that merely parses the file."""
    wide, sheet = frame.pivot(index="row", columns="column", values="value"), frame[:20_000]
    matrix = scipy.sparse.coo_array((frame["value"], (frame["row"], frame["column"])))
    cases = {
        "a.csv": (lambda p: frame.to_csv(p, index=False), pd.read_csv),
        "a.csv.gz": (
            lambda p: frame.to_csv(p, index=False, compression={"method": "gzip", "compresslevel": 1}),
            pd.read_csv,
        ),
        "a.dat": (
            lambda p: p.write_text(frame.to_csv(index=False).replace(",", "::")),
            lambda p: pd.read_csv(p, sep=":"),
        ),
        "a.txt": (
            lambda p: p.write_text(frame.to_csv(index=False).replace(",", "  ")),
            lambda p: pd.read_csv(p, sep=r"\s+"),
        ),
        "a.parquet": (frame.to_parquet, pd.read_parquet),
        "a.xlsx": (lambda p: sheet.to_excel(p, index=False), lambda p: pd.read_excel(p, engine="calamine")),
        "a.mtx": (lambda p: scipy.io.mmwrite(p, matrix), lambda p: scipy.io.mmread(p).tocsr()),
        "a.npz": (lambda p: scipy.sparse.save_npz(p, matrix), lambda p: scipy.sparse.load_npz(p).tocsr()),
        "a.npy": (lambda p: np.save(p, wide.to_numpy()), lambda p: np.nonzero(np.isfinite(np.load(p)))),
        "wide.csv": (wide.to_csv, pd.read_csv),
    }
    for name, (write, parse) in cases.items():
        write(folder / name)
        yield (
            f"read {name}",
            lambda n=name: qmc_dask.ingest(folder / n, wide=n == "wide.csv"),
            lambda n=name, parse=parse: parse(folder / n),
        )
    quick = {"solver": "variational", "max_iter": 10}
    yield (
        "complete",
        lambda: qmc_dask.complete(folder / "wide.csv", folder / "out.csv", force=True, **quick),
        lambda: pd.read_csv(folder / "wide.csv").to_csv(folder / "out.csv"),
    )


def solvers(data, frame, rank):
    """Three iterations, against three pairs of SciPy's sparse products, the least that a pass could do."""
    codes = [frame[side].factorize()[0] for side in ("row", "column")]
    matrix = scipy.sparse.csr_array((frame["value"].astype(float), codes))
    right = np.ones((matrix.shape[1], rank))
    cases = [("variational", name) for name in ("probit", "logit", "gaussian")] + [
        ("gibbs", "probit"),
        ("gibbs", "logit"),
    ]
    cases += [("rtrmc", "gaussian"), ("rtrmc", "probit"), ("projected-gradient", "probit")]
    cases += [(qmc_dask.LogBarrier(lam=0.1), "probit")] * (data.n_rows * data.n_columns < 30 * len(data) and rank < 100)
    for solver, likelihood in cases:
        options = {"solver": solver, "likelihood": likelihood, "rank": rank, "max_iter": 3}
        yield (
            f"fit {getattr(solver, 'name', solver)} {likelihood}",
            lambda o=options: qmc_dask.fit(data, **o),
            lambda: [matrix.T @ (matrix @ right) for _ in range(3)],
        )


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


def commands(frame, folder):
    """Against a process that only imports our dependencies and parses the file."""

    def run(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)

    frame.to_csv(folder / "a.csv", index=False)
    floor = run("-c", "import numba, dask, zarr, pyarrow, pandas; pandas.read_csv('a.csv')")
    lines = ["ingest a.csv d.zarr", "split d.zarr t.zarr u.zarr", "fit d.zarr m.zarr --solver variational --max-iter 3"]
    lines += ["predict m.zarr a.csv -o o.csv", "recommend m.zarr d.zarr -o o.csv", "report m.zarr u.zarr -o o.html"]
    for line in [*(f"{line} --force" for line in lines), "evaluate m.zarr a.csv", "info d.zarr"]:
        yield line.split()[0], run("-m", "qmc_dask", *line.split()), floor


def on_a_cluster(frame, folder):
    """Against the same call on threads."""
    stored = qmc_dask.ingest(frame, folder / "c.zarr", force=True)
    calls = {"ingest": lambda **where: qmc_dask.ingest(folder / "a.csv", folder / "e.zarr", force=True, **where)}
    for solver in ("variational", "gibbs", "rtrmc", "projected-gradient"):
        calls[f"fit {solver}"] = lambda solver=solver, **where: qmc_dask.fit(
            stored, solver=solver, rank=10, max_iter=3, **where
        )
    with local_cluster(2) as client:
        for name, call in calls.items():
            call(client=client)
            yield name, lambda call=call: call(client=client), lambda call=call: call(threads=2)


@click.command(help=__doc__)
@out_option
@click.option(
    "--scale",
    "scales",
    multiple=True,
    default=[5_000, 200_000],
    show_default=True,
    help="Observations; may be repeated.",
)
def main(out, scales):
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for scale in scales:
            made = inputs(scale)
            groups = [("Python", "tall, 2 levels", readers(made["tall, 2 levels"][0], folder))]
            for kind, (frame, rank) in made.items():
                data = qmc_dask.ingest(frame)
                groups += [
                    ("Python", kind, solvers(data, frame, rank)),
                    ("Python", kind, uses(data, frame, rank, folder)),
                ]
            groups += [("command", kind, commands(frame, folder)), ("cluster", kind, on_a_cluster(frame, folder))]
            for interface, kind, cases in groups:
                floors = {}
                for feature, ours, floor in cases:
                    floors[floor] = floors.get(floor) or best(floor)
                    lines.append(
                        {
                            "size": scale,
                            "interface": interface,
                            "input": kind,
                            "feature": feature,
                            "seconds": best(ours),
                            "floor": floors[floor],
                        }
                    )
    table = pd.DataFrame(lines).eval("ratio = seconds / floor")
    report(out, "sweep", table)


if __name__ == "__main__":
    main()
