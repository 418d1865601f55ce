"""Commands that fit, here or as a job."""

from typing import Any

import click

from . import options

every = click.option(
    "--checkpoint-every", type=click.FloatRange(0), metavar="SECONDS", help="Time between checkpoints; by default 60."
)


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.argument("model")
@options.model_options
@options.features
@options.local
@options.remote
@click.option(
    "--checkpoint",
    metavar="PATH",
    help="Where to keep progress; by default MODEL.checkpoint, until the model is saved.",
)
@every
@options.force
@options.progress
def fit(
    data: tuple[str, ...],
    model: str,
    checkpoint: str | None,
    checkpoint_every: float | None,
    force: bool,
    progress: bool,
    **given: Any,
) -> None:
    """Fit a model to DATA, a store or raw files. If it is interrupted, run it again to resume."""
    from qmc_dask.fitting import fit
    from qmc_dask.solvers.checkpoints import Checkpoint
    from qmc_dask.store import locations

    arguments = options.fit_arguments(given)
    kept = Checkpoint(checkpoint or f"{locations.locate(model)}.checkpoint", final=checkpoint is not None)
    kept.every = kept.every if checkpoint_every is None else checkpoint_every
    with options.running(given) as where:
        fitted = fit(
            data[0] if len(data) == 1 else list(data),
            path=model,
            force=force,
            checkpoint=kept,
            progress=progress,
            **where,
            **arguments,
        )
    if checkpoint is None:
        locations.remove(locations.locate(kept.path))
    options.show(fitted.summary())


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.argument("out")
@options.reading
@options.features
@options.local
@options.remote
@options.force
def update(model: str, data: tuple[str, ...], out: str, force: bool, **given: Any) -> None:
    """Let MODEL learn from new DATA, without the old, and save it as OUT. With --force, that may be MODEL."""
    from qmc_dask.ingestion import readers
    from qmc_dask.model.model import load
    from qmc_dask.store import groups, locations

    features = options.features.take(given)
    locations.check_apart([out], readers.places([*data, *features.values()]))
    groups.check_writable(out, "model", force)
    with options.running(given) as where:
        new = data[0] if len(data) == 1 else list(data)
        updated = load(model).update(new, **where, **features, **options.reading.take(given))
    updated.save(out, force=force)
    options.show(updated.summary())


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.argument("model")
@click.option("--job", required=True, metavar="FOLDER", help="Where the job keeps its state, log and checkpoints.")
@options.remote
@options.model_options
@options.features
@every
@options.force
def submit(
    data: tuple[str, ...], model: str, job: str, checkpoint_every: float | None, force: bool, **given: Any
) -> None:
    """Start a fit on a cluster and return at once. Submit it again to resume it."""
    from qmc_dask import jobs

    if not options.remote.take(given):
        raise click.UsageError("Give --scheduler or --scheduler-file.")
    arguments: dict[str, Any] = options.fit_arguments(given) | (
        {} if checkpoint_every is None else {"checkpoint_every": checkpoint_every}
    )
    with options.running(given) as where:
        options.show(jobs.submit(list(data), model, job=job, force=force, **where, **arguments))


@click.command()
@click.argument("job")
@options.as_json
@click.option("--wait", is_flag=True, help="Wait for the job to end, and fail unless it is done.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait no longer than this.")
def status(job: str, as_json: bool, wait: bool, timeout: float | None) -> None:
    """Show a job's state: queued, running, done, failed, cancelled or lost."""
    from qmc_dask import jobs

    report = jobs.status(job, wait, timeout)
    options.show(report, as_json)
    if wait and report["state"] != "done":
        raise SystemExit(1)


@click.command()
@click.argument("job")
def cancel(job: str) -> None:
    """Stop a job after its current iteration, leaving a checkpoint."""
    from qmc_dask import jobs

    jobs.cancel(job)
    options.show(jobs.status(job, wait=True, timeout=5))
