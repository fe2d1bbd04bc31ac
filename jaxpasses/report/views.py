"""The result of `explain`."""

from __future__ import annotations

import os
import pathlib
import shutil

from jaxpasses.report import page, text
from jaxpasses.report.findings import Findings


class Report(Findings):
    """Findings that print as text, show as a page in a notebook, and save as one."""

    def __repr__(self) -> str:
        return text.render(self, shutil.get_terminal_size((120, 24)).columns)

    def _repr_html_(self) -> str:
        return page.for_notebook(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file, which has no scripts and loads nothing."""
        pathlib.Path(path).expanduser().write_text(page.for_file(self), encoding="utf-8", errors="backslashreplace")
