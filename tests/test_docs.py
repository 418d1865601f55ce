"""Every example in the manual runs."""

import re
import shlex
from pathlib import Path

import pytest
from conftest import identical, triples

import qmc_dask
from benchmarks.biases import bias_rmse
from benchmarks.processes import Processes
from qmc_dask import synthetic
from qmc_dask.ingestion import formats
from qmc_dask.solvers import SOLVERS, choice

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]
SCHEDULER = "tcp://127.0.0.1:8786"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, cli, tmp_path, request):
    ratings = synthetic.quantized(60, 20, 2, p=0.7).data.to_frame().set_axis(["user", "item", "rating"], axis=1)
    ratings.to_csv("ratings.csv", index=False)
    ratings[:20].assign(user=99).to_csv("today.csv", index=False)
    survey = ratings.pivot(index="user", columns="item", values="rating").add_prefix("q").rename_axis("id")
    survey.assign(age=range(20, 140, 2), mood=["low", "fair", None, "high"] * 15).to_csv("survey.csv")
    text, names = page.read_text(), {}
    if SCHEDULER in text:
        cluster = Processes(tmp_path, workers=1)
        request.addfinalizer(cluster.__exit__)
        text = text.replace(SCHEDULER, cluster.address)
    for language, code in EXAMPLE.findall(text):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else []:
            program, *arguments = shlex.split(line, comments=True)
            assert program == "qmc-dask"
            cli(*arguments)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "cluster/README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.fixture
def example_module(tmp_path, monkeypatch):
    """Save the design page's example that holds this text as a module, and give its name."""

    def save(text, name):
        (code,) = [code for _, code in EXAMPLE.findall((ROOT / "docs/design.md").read_text()) if text in code]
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
