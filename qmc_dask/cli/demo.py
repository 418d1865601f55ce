"""The whole path in one command."""

import tempfile
import time

import click


@click.command()
@click.option("--workers", type=int, default=2, show_default=True, help="Processes in the local cluster.")
@click.option("--n-observations", type=int, default=1_000_000, show_default=True)
def demo(workers: int, n_observations: int) -> None:
    """Generate ratings, ingest them, fit on a local cluster, and compare with a baseline."""
    from qmc_dask import synthetic
    from qmc_dask.fitting import fit
    from qmc_dask.ingestion.pipeline import ingest
    from qmc_dask.parallel import clusters

    click.echo("The first run also compiles the kernels, which takes some seconds.", err=True)
    side = int((n_observations * 18) ** 0.5)
    with tempfile.TemporaryDirectory() as folder:
        generated = synthetic.ratings(side * 3 // 2, side * 2 // 3, n_observations).data.to_frame()
        generated.set_axis(["user", "item", "rating"], axis=1).to_csv(f"{folder}/ratings.csv", index=False)
        data = ingest(f"{folder}/ratings.csv", f"{folder}/ratings.zarr", progress=True)
        train, test = data.split(0.1, paths=(f"{folder}/train.zarr", f"{folder}/test.zarr"))
        with clusters.local_cluster(workers) as client:
            start = time.perf_counter()
            model = fit(train, solver="variational", client=client, progress=True)
            seconds = time.perf_counter() - start
        errors = model.evaluate(test)
    click.echo(
        f"Fitted {len(train):,} ratings on {workers} workers in {seconds:.1f} s. On {len(test):,} held-out ratings:"
    )
    click.echo(f"  qmc_dask                  RMSE {errors['rmse']:.4f}, log-loss {errors['log_loss']:.4f}")
    click.echo(f"  baseline of biases alone  RMSE {errors['baseline_rmse']:.4f}")
