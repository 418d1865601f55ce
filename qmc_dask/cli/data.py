"""Commands that make and describe data."""

from typing import Any

import click

from qmc_dask.errors import InputError

from . import options
from .options import Group, flag


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("store")
@options.reading
@options.local
@options.remote
@options.force
@options.progress
def ingest(sources: tuple[str, ...], store: str, force: bool, progress: bool, **given: Any) -> None:
    """Read files, folders, globs or URLs into a store."""
    from qmc_dask.ingestion.pipeline import ingest

    with options.running(given) as where:
        data = ingest(list(sources), store, force=force, progress=progress, **where, **options.reading.take(given))
    options.show(data.summary())


@click.command()
@click.argument("path")
@options.as_json
@click.option(
    "--graph/--no-graph", default=True, help="Judge the pattern of observed entries, which takes some passes."
)
@options.reading
def info(path: str, as_json: bool, graph: bool, **given: Any) -> None:
    """Describe data or a model."""
    from qmc_dask import theory
    from qmc_dask.ingestion.pipeline import as_observations
    from qmc_dask.model.model import load
    from qmc_dask.store import groups

    if groups.is_stored(path) and groups.Stored.open(path).kind == "model":
        if options.reading.take(given):
            raise InputError("It is a model, so the options that say how to read data can have no effect.")
        return options.show(load(path).summary(), as_json)
    data = as_observations(path, progress=False, **options.reading.take(given))
    facts = data.summary()
    if graph and data.n_observations:
        found = theory.sampling_graph(data)
        names = "sigma_1", "sigma_2", "components", "empty_rows", "empty_columns"
        facts |= {name: getattr(found, name) for name in names} | {"sampling": found.verdict}
    options.show(facts, as_json)


@click.command()
@click.argument("data")
@click.argument("train")
@click.argument("held_out", metavar="TEST")
@click.option("--test", type=float, help="The share to hold out; by default 0.1. With --by last, it may be a count.")
@click.option("--by", type=click.Choice(["random", "time", "last"]), help="Chance, the latest of all, or each row's.")
@click.option("--seed", type=click.IntRange(0))
@options.reading
@options.force
def split(data: str, train: str, held_out: str, force: bool, **given: Any) -> None:
    """Split data into two stores."""
    from qmc_dask.ingestion import readers
    from qmc_dask.ingestion.pipeline import as_observations
    from qmc_dask.store import groups, locations

    locations.check_apart([train, held_out], readers.places(data))
    for path in (train, held_out):
        groups.check_writable(path, "store", force)
    observations = as_observations(data, progress=True, **options.reading.take(given))
    chosen = {name: given[name] for name in ("test", "seed", "by") if given[name] is not None}
    parts = observations.split(paths=(train, held_out), force=force, **chosen)
    options.show({"train": len(parts[0]), "test": len(parts[1])})


@click.group()
def generate() -> None:
    """Write a generated matrix to a store."""


def _generator(name: str, summary: str, *flags: click.Option) -> None:
    shared = (
        flag("--n-rows", "Rows.", int),
        flag("--n-columns", "Columns.", int),
        flag("--seed", "Seed.", click.IntRange(0)),
    )
    group = Group(*shared, *flags)

    @generate.command(name, help=summary)
    @click.argument("out")
    @group
    @options.force
    def command(out: str, force: bool, **given: Any) -> None:
        from qmc_dask import synthetic
        from qmc_dask.likelihoods import choice as likelihoods

        chosen = group.take(given)
        if name == "quantized":
            paper = synthetic.paper_likelihood(chosen.get("levels", 5))
            fixed = {
                "thresholds": chosen.pop("thresholds", paper.thresholds),
                "sigma": chosen.pop("sigma", paper.sigma),
            }
            chosen["likelihood"] = likelihoods.named(chosen.get("likelihood", "probit"), **fixed)
        options.show(getattr(synthetic, name.replace("-", "_"))(path=out, force=force, **chosen).data.summary())


_generator(
    "ratings",
    "Netflix-shaped ratings from 1 to 5.",
    flag("--n-observations", "Ratings.", int),
    flag("--heavy-tails", "Heavy-tailed factors and logistic noise.", bool),
)
_generator(
    "quantized",
    "The quantized matrices of Bhaskar's paper.",
    flag("--rank", "Rank.", int),
    flag("--p", "The chance that an entry is observed, within a cluster.", float),
    flag("--q", "The same between the two clusters; by default p.", float),
    flag("--levels", "How many levels.", int),
    flag("--likelihood", "The noise.", click.Choice(["probit", "logit"])),
    flag("--thresholds", "The quantizer's thresholds.", options.numbers, "A,B,..."),
    flag("--sigma", "The scale of the noise.", float),
    flag("--alpha", "The largest entry.", float),
)
_generator(
    "low-rank",
    "Real entries of an exactly low-rank matrix.",
    flag("--rank", "Rank.", int),
    flag("--p", "The share of entries observed.", float),
    flag("--oversampling", "Or else, observations per degree of freedom.", float),
    flag("--noise", "Standard deviation of added noise.", float),
    flag("--condition", "Ratio of the largest singular value to the smallest.", float),
)
