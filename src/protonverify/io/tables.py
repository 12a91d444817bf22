"""Tables of numbers as text."""

import csv
import re
from pathlib import Path

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.io.dicom import require_existing

MAX_BYTES = 20_000_000


def write_columns(path: Path, columns: dict[str, Array]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(columns)
        np.savetxt(file, np.column_stack(list(columns.values())), "%.6g", ",", "\r\n")


def read_columns(path: Path) -> dict[str, Array]:
    """What `write_columns` wrote."""
    with path.open(newline="", encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    return dict(zip(names, np.array(rows, float).T, strict=True))


def read_numbers(path: Path) -> tuple[list[list[float]], list[str]]:
    """A table as people save it: its rows of numbers, and all its other lines.

    Columns may be parted by semicolons, tabs, commas or spaces, and decimals by commas unless columns are.
    """
    require_existing(path)
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is not a text file of up to {MAX_BYTES / 1e6:g} MB.")
    rows, others = [], []
    for line in path.read_text("utf-8-sig", errors="replace").splitlines():
        cells = line.partition("#")[0].replace('"', "").strip()
        # A title may start with a number, but a row that holds a word must not be passed over as one.
        worded = re.search(r"[a-df-z]{2}", cells, re.IGNORECASE)
        if not re.match(r"[-+]?\.?\d", cells.lstrip(",;\t ")) or (
            worded and re.match(r"\S+ +[^\W\d]", cells)
        ):
            others.append(line)
            continue
        try:
            rows.append([float(cell.replace(",", ".")) for cell in _cells(line.partition("#")[0])])
        except ValueError as error:
            raise InputError(f"{path} has a line that is not all numbers: {line[:60]}") from error
    return rows, others


def _cells(line: str) -> list[str]:
    line = line.strip()
    commas_part_columns = "," in line and not re.search(r"[;\t]|[^,\s]\s+[^,\s]", line)
    cells = (
        next(csv.reader([line], skipinitialspace=True))
        if commas_part_columns
        else re.split(r"[;\s]+", line.replace('"', ""))
    )
    return [cell for cell in cells if cell.strip()]
