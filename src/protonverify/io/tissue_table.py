"""A user's table of thermoacoustic tissue properties."""

import re
from pathlib import Path

import numpy as np

from protonverify.acoustics.tissue import Tissue
from protonverify.core.errors import InputError, require_between
from protonverify.io.tables import read_numbers

MAX_TISSUES = 8
# In the order of Tissue's fields: how a heading names each, and its range.
_COLUMNS = {
    "lowest HU": (r"\bhu\b|hounsfield|ct number", -5000, 5000),
    "sound speed in m/s": (r"speed|velocity", 1300, 3500),
    "density in kg/m3": (r"density", 800, 2500),
    "Grueneisen value": (r"gr.{1,2}neisen|gamma", 0.01, 2),
    "attenuation in dB/cm/MHz": (r"attenuation|absorption", 0, 25),
}


def read_tissues(path: Path) -> tuple[Tissue, ...]:
    """The columns may come in any order. The first tissue also stands in for all below it."""
    rows, others = read_numbers(path)
    headings = (
        [re.search(pattern, line.replace("_", " "), re.IGNORECASE) for pattern, _, _ in _COLUMNS.values()]
        for line in reversed(others)
    )
    places = next(([one.start() for one in found if one] for found in headings if all(found)), None)
    if not places or {len(row) for row in rows} != {len(_COLUMNS)} or len(rows) > MAX_TISSUES:
        raise InputError(
            f"{path} is not a table of up to {MAX_TISSUES} tissues under a heading that names: "
            f"{', '.join(_COLUMNS)}."
        )
    table = np.unique(np.array(rows)[:, np.argsort(np.argsort(places))], axis=0)
    if (np.diff(table[:, 0]) == 0).any():
        raise InputError(f"{path} has two tissues that start at the same CT number.")
    for (name, (_, low, high)), column in zip(_COLUMNS.items(), table.T, strict=True):
        for value in column:
            require_between(f"In {path}, a {name}", value, low, high)
    return tuple(Tissue(f"from {row[0]:g} HU", *row) for row in table.tolist())
