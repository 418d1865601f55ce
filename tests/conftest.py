import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import qmc_dask
from benchmarks.processes import Processes, wait_until
from qmc_dask import synthetic
from qmc_dask.cli import main
from qmc_dask.parallel.clusters import connect

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

QUICK = "--solver", "variational", "--rank", "2"
LONG = {"solver": "variational", "rank": 2, "max_iter": 40, "tol": 0.0}
SOLVERS = {
    "variational": qmc_dask.Variational(),
    "gibbs": qmc_dask.Gibbs(draws=24),
    "rtrmc": qmc_dask.RTRMC(),
    "projected-gradient": qmc_dask.ProjectedGradient(),
    "log-barrier": qmc_dask.LogBarrier(lam=0.5),
}


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]


@pytest.fixture(scope="session")
def generated():
    """Large enough for two tasks."""
    return synthetic.quantized(260, 120, 2, p=0.45, seed=1)


@pytest.fixture(scope="session")
def parts(generated):
    return generated.data.split(0.15)


@pytest.fixture
def large(monkeypatch):
    """Sizes at which small data is treated as large: columns in blocks, tasks at the store, and lazy models."""
    for name, size in {
        "solvers.problem.MANY": 50,
        "solvers.problem.COLUMN_BLOCK": 24,
        "solvers.fields.FEW_LINES": 50,
        "parallel.storing.FEW_LINES": 50,
        "data.schema.FEW_LINES": 50,
        "store.arrays.CHUNK_LINES": 48,
        "store.arrays.CHUNK_STRINGS": 48,
        "model.schema.LARGE": 5000,
        "ingestion.merge.ID_RUN": 50,
    }.items():
        monkeypatch.setattr(f"qmc_dask.{name}", size)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in a fresh folder. A failure must be expected, and must come without a traceback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qmc_dask.solvers.bayes.gibbs.DRAWS", 12)  # These tests are not about accuracy.

    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.stderr if fails else result.stdout

    return run


@pytest.fixture
def read(tmp_path):
    """Ingest a file with this content."""

    def run(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return qmc_dask.ingest(tmp_path / name, **options)

    return run


@pytest.fixture
def ratings():
    """A small long table of ratings from 1 to 5."""
    rng = np.random.default_rng(5)
    users, items = np.divmod(np.sort(rng.choice(12 * 8, 60, replace=False)), 8)
    return pd.DataFrame({"user": users + 1, "item": items + 201, "rating": rng.permutation(60) % 5 + 1})


@pytest.fixture
def small_model(cli, ratings):
    """`m.zarr`, fitted to `ratings.csv`."""
    ratings.to_csv("ratings.csv", index=False)
    cli("fit", "ratings.csv", "m.zarr", *QUICK)
    return qmc_dask.load("m.zarr")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("QMC_DASK_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("Set QMC_DASK_DATA to the folder of real data sets.")
    return folder


@pytest.fixture(scope="module")
def store(tmp_path_factory, parts):
    return parts[0].save(tmp_path_factory.mktemp("data") / "data.zarr")


@pytest.fixture(scope="module")
def direct(store):
    return qmc_dask.fit(store, threads=2, **LONG)


@pytest.fixture(scope="module")
def processes(tmp_path_factory, direct):
    with Processes(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def client(processes):
    """Of a cluster with exactly two workers, whatever the test before did to it."""
    processes.kill(*processes.workers[2:])
    while len(processes.workers) < 2:
        processes.add_worker()
    with connect(processes.address) as connected, connected.as_current():
        wait_until(
            lambda: set(connected.run(os.getpid, on_error="ignore").values()) == {w.pid for w in processes.workers}
        )
        yield connected


def triples(data):
    """Observations, or a long frame, as a dictionary, with ids as text."""
    frame = data if isinstance(data, pd.DataFrame) else data.to_frame()
    return {(str(row), str(column)): value for row, column, value in frame.iloc[:, :3].itertuples(index=False)}


def dense(model):
    return model.row_factors @ model.column_factors.T


def identical(a, b):
    return np.array_equal(a.row_factors, b.row_factors) and np.array_equal(a.column_factors, b.column_factors)


def python(code, *arguments, **environment):
    """Run code in a new process, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
