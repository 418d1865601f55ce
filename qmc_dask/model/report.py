"""One self-contained HTML page about a model."""

import base64
import io
import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from qmc_dask.display import brief
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.kernels import links
from qmc_dask.kernels.vectors import Array
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location

from .diagnosis import Diagnosis, diagnose
from .model import Model

MOST_ITEMS = 150


class Plot(NamedTuple):
    title: str
    caption: str
    image: str


class Item(NamedTuple):
    name: str
    scale: str
    blank: float  # The share of the rows in which it was not observed.
    tested: int
    error: float | None  # Over that of the column's own baseline.


def write_report(model: Model, path: Location | None, data: Any = None, *, force: bool = False, **options: Any) -> None:
    """Write the page. With `data`, which should be held out, it also shows errors, by item too, and calibration."""
    model.matrix.check_has_values("A report")
    if data is None and options:
        raise InputError(
            f"--{next(iter(options)).replace('_', '-')} says how to read held-out data, but none is given."
        )
    outputs.check_file(path, force, readers.places([data]))
    errors = {} if data is None else model.evaluate(data, **options)
    diagnosis = None if data is None else diagnose(model.matrix, model.settings["mean"], data, **options)
    listed = np.sort(np.argsort(-model.matrix.columns.whole.counts[:-1].astype(int), kind="stable")[:MOST_ITEMS])
    items, loadings = _items(model, listed, diagnosis), _loadings(model, listed)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        plots = list(_plots(model, diagnosis))
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    with outputs.open_file(path) as stream:
        facts = {"summary": model.summary(), "errors": errors, "items": items, "loadings": loadings}
        stream.write(template.render(facts, plots=plots, brief=brief).encode())


def _items(model: Model, listed: Array, diagnosis: Diagnosis | None) -> list[Item]:
    counts, items = model.matrix.columns.whole.counts, []
    for j, name in zip(listed, map(str, model.column_ids[listed]), strict=True):
        tested, own, baseline = (0, 0, 0) if diagnosis is None else diagnosis.by_column[:, j]
        scale = model.scales[name].kind if model.scales else ""
        error = math.sqrt(own / baseline) if baseline else None
        items.append(Item(name, scale, 1 - counts[j] / model.shape[0], int(tested), error))
    return items


def _loadings(model: Model, listed: Array) -> Any:
    """Of those columns, under the factor that each loads on most."""
    loadings = model.loadings()
    if margins := model.matrix.base.recoding.margins:
        listed = np.flatnonzero(np.isin(np.repeat(np.arange(model.shape[1]), np.diff(margins.facets.firsts)), listed))
    sizes = abs(loadings.to_numpy()[listed, :-1])
    return loadings.iloc[listed[np.lexsort([-sizes.max(axis=1), sizes.argmax(axis=1)])]]


def _plots(model: Model, diagnosis: Diagnosis | None) -> Iterator[Plot]:
    """Only those that have more than one point to show."""
    if len(model.history) > 1:
        caption = f"Loss per observation. The fit ended because: {model.stop_reason}."
        yield _plot("Convergence", caption, _convergence, model)
    if model.rank > 1:
        caption = f"How much each dimension adds to a score. Of {model.rank}, {model.effective_rank} matter."
        yield _plot("Spectrum", caption, _spectrum, model)
    if model.levels is not None:
        caption = "The chance of each level at a given score. Dashed lines are the thresholds."
        yield _plot("Levels", caption, _levels, model)
    if diagnosis is None:
        return
    if any(len(_filled(counts, 20)) > 1 for counts in diagnosis.calibration[0]):
        caption = "On the diagonal, predicted chances come true as often as they say."
        yield _plot("Calibration", caption, _calibration, model, diagnosis.calibration)
    for side, errors in zip(("row", "column"), diagnosis.by_count, strict=True):
        if len(_filled(errors[0], 10)) > 1 and not model.scales:  # A table has its list of items.
            caption = f"By how many entries the {side} had in training. The baseline has only the biases."
            yield _plot(f"Error by {side} count", caption, _errors, errors)


def _filled(counts: Array, least: int) -> Array:
    """The bins that have enough entries to be shown."""
    return np.flatnonzero(counts >= least)


def _plot(title: str, caption: str, draw: Any, *arguments: Any) -> Plot:
    figure, image = Figure((5.4, 3.5), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot()
    draw(axes, *arguments)
    if 1 < len(axes.get_legend_handles_labels()[0]) <= 12:
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(image, format="png", dpi=150)
    return Plot(title, caption, base64.b64encode(image.getvalue()).decode())


def _convergence(axes: Any, model: Model) -> None:
    for name, label in [("loss", "training"), ("validation_log_loss", "validation")]:
        if name in model.history[0]:
            axes.plot(
                range(1, len(model.history) + 1),
                [line[name] for line in model.history],
                ".-",
                markersize=3,
                label=label,
            )
    losses = [line["loss"] for line in model.history]
    if min(losses) > 0 and max(losses) > 100 * min(losses):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.0e}")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="iteration", ylabel="loss")


def _spectrum(axes: Any, model: Model) -> None:
    colours = ["C0" if k < model.effective_rank else "0.75" for k in range(model.rank)]
    axes.bar(np.arange(model.rank) + 1, model.spectrum, color=colours)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="dimension", ylabel="root mean square")


def _levels(axes: Any, model: Model) -> None:
    link = model.matrix.base.link
    scores = np.linspace(
        link.thresholds[0] - 3 * link.standard_variance, link.thresholds[-1] + 3 * link.standard_variance, 300
    )
    for level, chances in zip(
        model.matrix.levels.values, links.probabilities(link, scores, np.ones(300)).T, strict=True
    ):
        axes.plot(scores * link.unit, chances, label=f" {str(level)[:30]}")
    axes.vlines(link.thresholds * link.unit, 0, 1, "0.6", "dashed", linewidth=0.8)
    axes.set(xlabel="score", ylabel="probability")


def _calibration(axes: Any, model: Model, sums: Array) -> None:
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    for level, n, predicted, observed in zip(model.matrix.levels.values, *sums, strict=True):
        enough = _filled(n, 20)
        axes.plot(
            predicted[enough] / n[enough], observed[enough] / n[enough], "o-", markersize=3, label=f" {str(level)[:30]}"
        )
    axes.set(xlabel="predicted", ylabel="observed")


def _errors(axes: Any, sums: Array) -> None:
    n, squared, baseline = sums
    octaves = _filled(n, 10)
    for label, total in [("model", squared), ("baseline", baseline)]:
        axes.plot(octaves, np.sqrt(total[octaves] / n[octaves]), "o-", label=label)
    axes.set_xticks(octaves, [f"{2**k - 1:,}+" if k else "0" for k in octaves], rotation=45)
    axes.set(xlabel="entries in training", ylabel="RMSE", ylim=(0, None))
