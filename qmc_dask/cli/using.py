"""Commands that use a model."""

from typing import Any

import click

from . import options

count = click.option("-n", type=int, default=10, show_default=True, help="How many for each.")
include_seen = click.option("--include-seen", is_flag=True, help="Leave nothing out.")
by = click.option(
    "--by", type=click.Choice(["both", "rating", "choice"]), help="The chance of choosing and liking, or only one."
)


def _seen(data: str | None, include_seen: bool) -> dict[str, Any]:
    """Without data, a loaded model has to be told to go without."""
    return {"seen": data or (False if include_seen else None), "include_seen": include_seen}


@click.command()
@click.argument("model")
@click.argument("data")
@options.as_json
@click.option("--top", type=int, metavar="N", help="Also NDCG and recall of each row's top N.")
@click.option("--seen", metavar="DATA", help="With --top: the training data, which is left out of the lists.")
@include_seen
@by
@click.option("--relevant", metavar="VALUE", help="With --top: the least value that should be found.")
@options.reading
@options.cluster
def evaluate(
    model: str,
    data: str,
    as_json: bool,
    top: int | None,
    seen: str | None,
    include_seen: bool,
    relevant: str | None,
    by: str | None,
    **given: Any,
) -> None:
    """Measure a model's errors on held-out data."""
    from qmc_dask.model.model import load

    fitted, left_out = load(model), _seen(seen, include_seen)
    with options.running(given) as where:
        errors = fitted.evaluate(
            data, top=top, relevant=relevant, by=by, **left_out, **where, **options.reading.take(given)
        )
    options.show(errors, as_json)


@click.command()
@click.argument("model")
@click.argument("pairs")
@options.results
@click.option("--proba", is_flag=True, help="Add each level's probability.")
@options.reading
@options.cluster
@options.force
def predict(model: str, pairs: str, out: str | None, proba: bool, force: bool, **given: Any) -> None:
    """Predict the value of each (row, column) in PAIRS."""
    from qmc_dask.ingestion import readers
    from qmc_dask.model.model import load
    from qmc_dask.store import locations

    locations.check_apart([out], readers.places([model]))
    fitted = load(model)
    with options.running(given) as where:
        fitted.write_predictions(pairs, out, proba, force=force, **where, **options.reading.take(given))


@click.command()
@click.argument("model")
@click.argument("data")
@click.option("--threshold", type=float, default=5.0, show_default=True, help="In deviations of the noise.")
@options.output
@options.reading
@options.cluster
@options.force
def outliers(model: str, data: str, threshold: float, out: str | None, force: bool, **given: Any) -> None:
    """List the observations in DATA that lie far from their predictions, furthest first."""
    from qmc_dask.ingestion import readers
    from qmc_dask.model.model import load
    from qmc_dask.model.results import write_batches
    from qmc_dask.store import outputs

    outputs.check_file(out, force, readers.places([model, data]))
    fitted = load(model)
    with options.running(given) as where:
        found = fitted.outliers(data, threshold, **where, **options.reading.take(given))
    write_batches([{name: found[name].to_numpy() for name in found}], out)


@click.command()
@click.argument("model")
@click.argument("data", required=False)
@count
@click.option("--row", "rows", multiple=True, metavar="ID", help="Only this row; may be repeated.")
@click.option("--allow", metavar="FILE", help="A file of the only column ids to consider, one to a line.")
@click.option("--exclude", metavar="FILE", help="A file of column ids to pass over.")
@click.option("--fold-in", "new", metavar="DATA", help="First add the new rows and columns in this data.")
@options.features
@include_seen
@by
@options.results
@options.cluster
@options.force
def recommend(
    model: str,
    data: str | None,
    n: int,
    rows: tuple[str, ...],
    new: str | None,
    by: str | None,
    include_seen: bool,
    out: str | None,
    force: bool,
    allow: str | None,
    exclude: str | None,
    **given: Any,
) -> None:
    """List each row's best columns, going by those that it has in DATA and leaving them out."""
    from qmc_dask.ingestion import readers
    from qmc_dask.ingestion.id_lists import read_ids
    from qmc_dask.ingestion.pipeline import without_options
    from qmc_dask.model.model import load
    from qmc_dask.store import locations

    files = {"allow": allow, "exclude": exclude}
    features = options.features.take(given)
    inputs = [model, new, *features.values(), *(path for path in files.values() if path != "-")]
    locations.check_apart([out], readers.places(inputs))
    locations.check_apart([out], ["/dev/stdin"] if "-" in files.values() else [])
    lists = {name: read_ids(path) for name, path in files.items() if path is not None}
    fitted = load(model)
    with without_options():
        fitted = fitted.fold_in(new, **features) if new or features else fitted
    wishes = {"by": by or "both"} | _seen(data, include_seen) | lists
    with options.running(given) as where:
        fitted.write_recommendations(out, list(rows) or None, n, force=force, **where, **wishes)


@click.command()
@click.argument("model")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@count
@click.option("--axis", type=click.Choice(["columns", "rows"]), default="columns", show_default=True)
@options.output
@options.force
def similar(model: str, ids: tuple[str, ...], n: int, axis: str, out: str | None, force: bool) -> None:
    """List the nearest columns, or rows, to each ID."""
    from qmc_dask.ingestion import readers
    from qmc_dask.model import recommend as recommending
    from qmc_dask.model.model import load
    from qmc_dask.model.results import write_batches
    from qmc_dask.store import outputs

    outputs.check_file(out, force, readers.places([model]))
    fitted = load(model)
    write_batches([recommending.similar(fitted.matrix, fitted.catalogue, list(ids), n, axis)], out)


@click.command()
@click.argument("table")
@click.option("-o", "--out", metavar="FILE", help="A file of the same kind as TABLE; by default, standard output.")
@click.option("--expected", is_flag=True, help="Fill in means where the values are numbers.")
@options.model_options
@options.local
@options.force
@options.progress
def complete(table: str, out: str | None, expected: bool, force: bool, progress: bool, **given: Any) -> None:
    """Fill in the blanks of a wide table, and keep the rest as it is. For an analysis, use impute."""
    from qmc_dask.tables.complete import complete

    with options.running(given) as where:
        complete(table, out, expected=expected, force=force, progress=progress, **where, **options.fit_arguments(given))


@click.command()
@click.argument("table")
@click.option("-n", type=int, default=20, show_default=True, help="How many imputations.")
@click.option(
    "-o", "--out", metavar="FILE", help="A .csv, .tsv, .parquet, SPSS or Stata file; by default, standard output."
)
@options.model_options
@options.local
@options.force
@options.progress
def impute(table: str, n: int, out: str | None, force: bool, progress: bool, **given: Any) -> None:
    """Draw the blanks of a wide table N times. The result is one long table with .imp and .id, as mice reads it."""
    from qmc_dask.tables.impute import write_imputations

    with options.running(given) as where:
        write_imputations(table, out, n, force=force, progress=progress, **where, **options.fit_arguments(given))


@click.command()
@click.argument("model")
@click.option("--rows", is_flag=True, help="Each row's scores on the factors, and not each column's loadings.")
@click.option("--factors", type=int, metavar="N", help="How many; by default, those that matter.")
@click.option("--rotate/--no-rotate", default=True, help="By varimax, or else strongest first.")
@click.option("--biases/--no-biases", default=True, help="Add each column's bias.")
@options.output
@options.force
def loadings(model: str, rows: bool, biases: bool, out: str | None, force: bool, **given: Any) -> None:
    """List each column's loadings on the factors, by name."""
    from qmc_dask.ingestion import readers
    from qmc_dask.model.model import load
    from qmc_dask.model.results import write_batches
    from qmc_dask.store import outputs

    outputs.check_file(out, force, readers.places([model]))
    fitted = load(model)
    found = (fitted.scores(**given) if rows else fitted.loadings(biases=biases, **given)).reset_index()
    write_batches([{name: found[name].to_numpy() for name in found}], out)


@click.command()
@click.argument("model")
@click.argument("data", required=False)
@click.option("-o", "--out", metavar="FILE", help="The page; by default, standard output.")
@options.reading
@options.force
def report(model: str, data: str | None, out: str | None, force: bool, **given: Any) -> None:
    """Write an HTML page about a model, and its errors on held-out DATA."""
    from qmc_dask.model.model import load
    from qmc_dask.model.report import write_report
    from qmc_dask.store import locations

    locations.check_apart([out], [model])
    write_report(load(model), out, data, force=force, **options.reading.take(given))
