"""One self-contained HTML page about a model."""

import base64
import io
from collections.abc import Iterator
from functools import reduce
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from qmc_dask.data.cells import Coded
from qmc_dask.data.triples import Triples
from qmc_dask.display import brief
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.kernels import links
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location

from .matrix import Entries, as_observed
from .model import Model

BINS = 10
OCTAVES = 24


class Plot(NamedTuple):
    title: str
    caption: str
    image: str


class Diagnosis(NamedTuple):
    """Sums over the data."""

    calibration: Array  # (3, K, BINS): entries, predicted chance and times observed
    errors: Array  # (2, 3, OCTAVES): by side and training count: entries, our squared error, the baseline's


def write_report(model: Model, path: Location | None, data: Any = None, *, force: bool = False, **options: Any) -> None:
    """Write the page. With `data`, which should be held out, it also shows errors and calibration."""
    if data is None and options:
        raise InputError(
            f"--{next(iter(options)).replace('_', '-')} says how to read held-out data, but none is given."
        )
    outputs.check_file(path, force, readers.places([data]))
    errors = {} if data is None else model.evaluate(data, **options)
    diagnosis = None if data is None else diagnose(model, data, **options)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        plots = list(_plots(model, diagnosis))
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    with outputs.open_file(path) as stream:
        stream.write(template.render(summary=model.summary(), errors=errors, plots=plots, brief=brief).encode())


def diagnose(model: Model, data: Any, **options: Any) -> Diagnosis:
    matrix, mean = model.matrix, model.settings["mean"]

    def tally(triples: Triples) -> Diagnosis:
        entries, _ = matrix.locate(triples.rows, triples.columns)
        return reduce(add, (of_batch(batch, triples.values.where(some)) for some, batch in entries.batches()))

    def of_batch(entries: Entries, coded: Coded) -> Diagnosis:
        forecast, values = entries.forecast(), coded.decoded()
        squared, errors = (forecast.mean() - values) ** 2, []
        for side, at in ((entries.factors.rows, entries.rows), (entries.factors.columns, entries.columns)):
            octave = np.log2(side.counts[at] + 1.0).astype(int).clip(0, OCTAVES - 1)
            errors.append([np.bincount(octave, x, OCTAVES) for x in (None, squared, (values - mean) ** 2)])
        calibration, observed = np.zeros((3, len(matrix.levels), BINS)), as_observed(coded, matrix.levels)
        for level, chances in enumerate(forecast.probabilities().T):
            bins = (chances * BINS).astype(int).clip(0, BINS - 1)
            calibration[:, level] = [np.bincount(bins, x, BINS) for x in (None, chances, observed == level)]
        return Diagnosis(calibration, np.array(errors, float))

    return reduce(add, readers.stream(data, matrix.reading(options), Runner(), tally))


def _plots(model: Model, diagnosis: Diagnosis | None) -> Iterator[Plot]:
    yield _plot(
        "Convergence", f"Loss per observation. The fit ended because: {model.stop_reason}.", _convergence, model
    )
    yield _plot(
        "Spectrum",
        f"How much each dimension adds to a score. Of {model.rank}, {model.effective_rank} matter.",
        _spectrum,
        model,
    )
    if model.levels is not None:
        yield _plot(
            "Levels", "The chance of each level at a given score. Dashed lines are the thresholds.", _levels, model
        )
    if diagnosis is None:
        return
    if model.levels is not None:
        yield _plot(
            "Calibration",
            "On the diagonal, predicted chances come true as often as they say.",
            _calibration,
            model,
            diagnosis.calibration,
        )
    for side, errors in zip(("row", "column"), diagnosis.errors, strict=True):
        caption = f"By how many entries the {side} had in training. The baseline always predicts the training mean."
        yield _plot(f"Error by {side} count", caption, _errors, errors)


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
        enough = n >= min(20, n.max())
        axes.plot(
            predicted[enough] / n[enough], observed[enough] / n[enough], "o-", markersize=3, label=f" {str(level)[:30]}"
        )
    axes.set(xlabel="predicted", ylabel="observed")


def _errors(axes: Any, sums: Array) -> None:
    n, squared, baseline = sums
    octaves = np.flatnonzero(n >= min(10, n.max()))
    for label, total in [("model", squared), ("baseline", baseline)]:
        axes.plot(octaves, np.sqrt(total[octaves] / n[octaves]), "o-", label=label)
    axes.set_xticks(octaves, [f"{2**k - 1:,}+" if k else "0" for k in octaves], rotation=45)
    axes.set(xlabel="entries in training", ylabel="RMSE", ylim=(0, None))
