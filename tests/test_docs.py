"""The examples in the documentation run, and its links lead somewhere."""

import pathlib
import re

import pytest

from jaxpasses import passes, pipeline

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
PASSES = dict(re.findall(r"### (\w+)\n(.*?)(?=\n##|\Z)", (ROOT / "docs/passes.md").read_text("utf-8"), re.DOTALL))
WITHOUT_REMARKS = {"Simplify", "OutlineSubgraphs"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_and_uses_the_package(name, tmp_path, monkeypatch):
    if "import nnx" in EXAMPLES[name]:
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX.
    monkeypatch.chdir(tmp_path)
    fired = set()
    listener = lambda *told: fired.update(one.pass_name for one in told[-1].remarks if one.applied)  # noqa: E731
    monkeypatch.setattr(pipeline, "LISTENERS", [listener])
    names = {}
    exec(compile(EXAMPLES[name], name, "exec"), names)
    assert names.keys() & {"optimize", "explain", "jaxpasses"}
    assert fired >= {one for one, section in PASSES.items() if EXAMPLES[name] in section} - WITHOUT_REMARKS


def test_each_pass_has_an_example():
    assert {name for name, section in PASSES.items() if "```python" in section} == {*passes.__all__} - {"DEFAULT"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
