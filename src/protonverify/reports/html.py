"""One printable HTML page that needs no other file."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import Environment, StrictUndefined

Cell: TypeAlias = str | float | bool | None  # a bool says whether something passed


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    statement: str
    checks: Table | None = None
    outcome: str = ""  # in place of "pass" or "review"


@dataclass(frozen=True)
class Report:
    """In the order of the page. Every text is escaped."""

    title: str
    facts: dict[str, str]
    verdict: Verdict | None = None
    warnings: Sequence[str] = ()
    figures: dict[str, Path] = field(default_factory=dict)  # PNG files by their captions
    tables: Sequence[Table] = ()


def as_text(cell: Cell) -> str:
    if isinstance(cell, bool):
        return "pass" if cell else "review"
    if isinstance(cell, float):
        return f"{cell:z.{1 if abs(cell) >= 100 else 2 if abs(cell) >= 1 else 3}f}"
    return "" if cell is None else str(cell)


def _embedded(path: Path) -> str:
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


def render(report: Report, provenance: dict[str, Any], notice: str) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(as_text=as_text, embedded=_embedded)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(report=report, provenance=provenance, notice=notice)
