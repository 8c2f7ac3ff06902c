import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support import payments

NAME = "<img src=x onerror=document.title='ran'> $a$ 詐欺"


@pytest.mark.charts
def test_the_page_is_self_contained_and_keeps_names_as_text(imbtrain):
    browser_path = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    table = payments(400).replace({"fraud": NAME}).rename(columns={"ref": "<b>ref</b>"})
    table.to_csv("train.csv", index=False)
    figures = imbtrain.fit("--network MLP --bias_variance 3")
    parts = figures["bias_variance"]
    assert 0 < parts["variance"] < parts["error"] < 0.125

    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser_path).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("run/report.html").resolve().as_uri())
        assert page.inner_text("#summary") == figures["summary"]
        assert page.locator("#classes tbody th").all_inner_texts() == ["fine", NAME]
        assert "<b>ref</b>" in page.inner_text("ul")
        assert page.is_visible("#bias-variance")
        drawn = page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth > 0)")
        assert drawn == [True] * 4
        assert len([url for url in requests if not url.startswith("data:")]) == 1
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
