import re
import runpy
from functools import partial

import lightning as L
import pytest
import torch

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(path):
    return str(path.relative_to(ROOT))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")

    def run(page):
        script = tmp_path / "page.py"
        script.write_text("\n".join(SNIPPET.findall(page.read_text("utf-8"))), "utf-8")
        return runpy.run_path(str(script), run_name="__main__")

    return run


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if SNIPPET.search(p.read_text("utf-8"))], ids=name_of
)
def test_a_pages_snippets_run_from_top_to_bottom(page, run):
    run(page)


def test_the_readme_does_what_it_says_on_each_device(device, run, monkeypatch):
    monkeypatch.setattr(L, "Trainer", partial(L.Trainer, accelerator=device.type, devices=1))
    torch.manual_seed(0)
    names = run(PAGES[0])
    assert names["trainer"].strategy.root_device == device
    assert names["probabilities"][:, 1].mean().item() == pytest.approx(0.01, rel=0.01)
    assert names["actions"][names["y"][20_000:] == 1].float().mean() > 0.7


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
