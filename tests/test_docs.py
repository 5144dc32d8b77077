"""The manual's examples run, and its links lead somewhere."""

import pathlib
import re

import pytest

import jaxops

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if CODE.search(read(p))], ids=lambda p: p.name)
def test_examples_run_in_order(page, default_promotion):
    text, namespace = read(page), {"__name__": page.stem}
    for extra in ("numba", "torch"):
        if f"import {extra}\n" in text:
            pytest.importorskip(extra)
    for block in CODE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", CODE.sub("", read(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_manual():
    manual = "".join(map(read, PAGES))
    assert [name for name in jaxops.__all__ if not re.search(rf"`{name}\b", manual)] == []
