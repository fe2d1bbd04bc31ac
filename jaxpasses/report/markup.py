"""HTML in which every string is escaped unless `tag` made it."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

Content: TypeAlias = "str | Iterable[Content]"


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *content: Content, **attributes: str | bool) -> Markup:
    """An element. `name` may carry classes, as in "div.row.added"."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(classes)
    written = "".join(
        f" {key}" if value is True else f' {key}="{html.escape(value)}"' for key, value in attributes.items() if value
    )
    return Markup(f"<{element}{written}>{_joined(content)}</{element}>")


def folded(summary: Content, *content: Content, kind: str = "section", is_open: bool = False) -> Markup:
    return tag(f"details.{kind}", tag("summary", summary), *content, open=is_open)


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content, quote=False)
    return "".join(map(_joined, content))
