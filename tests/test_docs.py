"""Every example in the manual runs."""

import re
import shlex
from pathlib import Path

import pytest

from benchmarks.processes import Processes
from qmc_dask import synthetic

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]
SCHEDULER = "tcp://127.0.0.1:8786"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, cli, tmp_path, request):
    ratings = synthetic.quantized(60, 20, 2, p=0.7).data.to_frame().set_axis(["user", "item", "rating"], axis=1)
    ratings.to_csv("ratings.csv", index=False)
    survey = ratings.pivot(index="user", columns="item", values="rating").add_prefix("q").rename_axis("id")
    survey.assign(age=range(20, 80)).to_csv("survey.csv")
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
