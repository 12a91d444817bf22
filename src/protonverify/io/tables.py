"""Columns of numbers as CSV."""

import csv
from pathlib import Path

import numpy as np

from protonverify.core.grid import Array


def write_columns(path: Path, columns: dict[str, Array]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(columns)
        np.savetxt(file, np.column_stack(list(columns.values())), "%.6g", ",", "\r\n")


def read_columns(path: Path) -> dict[str, Array]:
    """What `write_columns` wrote."""
    with path.open(newline="", encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    return dict(zip(names, np.array(rows, float).T, strict=True))
