"""The result of `explain`."""

from __future__ import annotations

import functools
import os
import shutil

from jaxpasses.report import page, text
from jaxpasses.report.advice import Advice, for_findings
from jaxpasses.report.findings import Findings


class Report(Findings):
    """Findings that print as text, show as a page in a notebook, and save as one."""

    @functools.cached_property
    def advice(self) -> list[Advice]:
        """Changes that would make the function faster, and that only its author may make."""
        return for_findings(self)

    def __repr__(self) -> str:
        return text.render(self, self.advice, shutil.get_terminal_size((120, 24)).columns)

    def _repr_html_(self) -> str:
        return page.for_notebook(self, self.advice)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file, which has no scripts and loads nothing."""
        page.save(path, self.name, page.for_file(self, self.advice))
