"""Every example in the manual runs."""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from conftest import identical, triples

import qmc_dask
from benchmarks.biases import bias_rmse
from benchmarks.processes import Processes
from qmc_dask.ingestion import formats
from qmc_dask.solvers import SOLVERS, choice

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```(?P<language>sh|python)\n(?P<code>.*?)```(?:\n\n```output\n(?P<shown>.*?)```)?", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]
SCHEDULER = "tcp://127.0.0.1:8786"


def printed_by(language, code, names, cli):
    """Of several commands, a page shows what the last one prints."""
    if language == "python":
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        return printed.getvalue()
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "qmc-dask"
        printed = cli(*arguments)
    return printed


def without_numbers(text):
    return "".join(re.sub(r"-?\d[\d.,]*(e[+-]\d+)?", "#", text).split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, cli, tmp_path, request):
    """They print what is shown, but for numbers that can differ from one processor to the next."""
    text, names = page.read_text(), {}
    exec(EXAMPLE.search((ROOT / "docs/tutorial.md").read_text())["code"], {})
    if SCHEDULER in text:
        cluster = Processes(tmp_path, workers=1)
        request.addfinalizer(cluster.__exit__)
        text = text.replace(SCHEDULER, cluster.address)
    for example in EXAMPLE.finditer(text):
        printed = printed_by(example["language"], example["code"], names, cli)
        if example["shown"] is not None:
            assert without_numbers(printed) == without_numbers(example["shown"])


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "cluster/README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.fixture
def example_module(tmp_path, monkeypatch):
    """Save the design page's example that holds this text as a module, and give its name."""

    def save(text, name):
        (code,) = [code for _, code, _ in EXAMPLE.findall((ROOT / "docs/design.md").read_text()) if text in code]
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return save


def test_a_new_solver_is_one_file_and_one_line(example_module, monkeypatch, cli, parts):
    monkeypatch.setitem(SOLVERS, "alternating", example_module("(Solver)", "alternating") + ":Alternating")
    parts[0].save("train.zarr")
    cli("fit", "train.zarr", "model.zarr", "--solver", "alternating", "--rank", 2)
    model = qmc_dask.load("model.zarr")
    assert model.converged
    assert model.evaluate(parts[1])["rmse"] < 0.8 * bias_rmse(*(part.to_frame() for part in parts))

    options = {"solver": "alternating", "rank": 2, "checkpoint": "progress"}
    qmc_dask.fit("train.zarr", max_iter=2, **options)
    assert identical(qmc_dask.fit("train.zarr", **options), model)


def test_a_new_file_format_is_one_file_and_one_line(example_module, monkeypatch, ratings, tmp_path):
    monkeypatch.setattr(formats, "FILE_FORMATS", [example_module("def recognises", "feather"), *formats.FILE_FORMATS])
    ratings.to_feather(tmp_path / "ratings.feather")
    assert triples(qmc_dask.ingest(tmp_path / "ratings.feather")) == triples(ratings)


def test_the_page_of_formats_lists_what_checkpoints_hold():
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/formats.md").read_text()))))
    for name in SOLVERS:
        stored = {word for path in choice.named(name).schema.names("state") for word in path.split(".")}
        assert stored <= listed
