"""The examples in the documentation run."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_and_uses_the_package(name):
    names = {}
    exec(compile(EXAMPLES[name], name, "exec"), names)
    assert "optimize" in names
