"""Breathing traces: a table of time and amplitude, or Varian RPM's .vxp."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import median_filter

from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.patient import Patient
from protonverify.io.sheets import TIME, Sheet, clock_s
from protonverify.io.tables import read_lines

LONGEST_GAP_S = 2.0
LONGEST_TRACE_S = 4 * 3600
MAX_DROPPED_PERCENT = 2
_SIGNAL = ("amplitude", "signal", "breathing", "respiration", "value", "position", "pressure")


@dataclass(frozen=True, eq=False)
class Trace:
    times_s: Array  # from the first sample
    values: Array
    is_phase: bool  # as a share of the cycle; otherwise an amplitude
    source: str
    patient: Patient


def read_trace(path: Path, column: str | None = None) -> Trace:
    """`column` heads the amplitude. A marker's x, y and z give the one that moves most."""
    lines = [line.strip() for line in read_lines(path)]
    if "[Data]" in lines:
        return _read_vxp(path, lines, column)
    sheet = Sheet.read(path)
    time = sheet.column(*TIME)
    others = [n for n, heading in enumerate(sheet.headings) if heading and n != time]
    if column:
        candidates = [sheet.column(column)]
    elif len(others) == 1:
        candidates = others
    else:
        marker = [n for axis in "xyz" if (n := sheet.find(axis)) is not None]
        candidates = [n for n in [sheet.find(*_SIGNAL)] if n is not None] or marker
    if not candidates:
        raise InputError(
            f"It is unclear which column of {path} is the breathing: {', '.join(sheet.headings)}. "
            "Name it with --breathing-column."
        )
    times_s, unit = _times_s(sheet, time)
    kept = _in_order(path, times_s)
    signals = {n: sheet.numbers(n)[kept] for n in candidates}
    chosen = max(signals, key=lambda n: signals[n].std())
    source = f"the column '{sheet.headings[chosen]}' of a table{unit}" + _dropped(kept)
    return Trace(times_s[kept] - times_s[kept][0], signals[chosen], False, source, Patient())


def _times_s(sheet: Sheet, column: int) -> tuple[Array, str]:
    """Breathing is sampled 2 to 200 times a second, which tells seconds from milliseconds."""
    times = sheet.times_s(unstated_unit_s=1)
    if sheet.unit(column) or clock_s(sheet.texts(column)[0]) is not None or len(times) < 2:
        return times, ""
    step = np.median(np.diff(times))
    if not (step <= 0.5 or 5 <= step <= 500):
        raise InputError(
            f"The times in {sheet.path} are {step:g} apart, in no stated unit. "
            "Head their column time_s or time_ms."
        )
    return (times, ", with times taken as s") if step <= 0.5 else (times / 1000, ", with times taken as ms")


def _in_order(path: Path, times_s: Array) -> Array:
    """Which samples to keep. Recorders leave a few wild stamps, and a last row of zeros."""
    kept = np.abs(times_s - median_filter(times_s, 5, mode="mirror")) <= LONGEST_GAP_S
    latest_s = np.maximum.accumulate(np.where(kept, times_s, -np.inf))
    kept[1:] &= times_s[1:] > latest_s[:-1]
    if 100 * np.mean(~kept) > MAX_DROPPED_PERCENT or kept.sum() < 10:
        raise InputError(
            f"Only {kept.sum()} of the {len(kept)} times in {path} rise from row to row. "
            "Give one recording, sorted by time, with times to 0.01 s and no thousands separators."
        )
    gaps_s = np.diff(times_s[kept])
    if gaps_s.max() > LONGEST_GAP_S or gaps_s.sum() > LONGEST_TRACE_S:
        raise InputError(
            f"{path} lasts {gaps_s.sum():.0f} s, with up to {gaps_s.max():.1f} s between samples; expected "
            f"one fraction without gaps over {LONGEST_GAP_S:g} s. Check the unit of its times."
        )
    return kept


def _dropped(kept: Array) -> str:
    return "" if kept.all() else f"; samples left out because their time is out of order: {np.sum(~kept)}"


def _read_vxp(path: Path, lines: list[str], column: str | None) -> Trace:
    """The recorder's own phase, which does not depend on the amplitude's disputed sign and scale."""
    start = lines.index("[Data]") + 1
    header = {name.casefold(): value for name, _, value in (line.partition("=") for line in lines[:start])}
    rows = {n: line.split(",") for n, line in enumerate(lines[start:], start + 1) if line}
    if not rows or "data_layout" not in header:
        raise InputError(f"{path} has no Data_layout, or no samples. Export it again.")
    sheet = Sheet(path, header["data_layout"].split(","), rows)
    times_s = sheet.times_s(unstated_unit_s=1e-3)
    kept = _in_order(path, times_s)
    values = sheet.numbers(sheet.column(column or "phase"))[kept]
    is_phase = (column or "phase").casefold() == "phase"
    return Trace(
        times_s[kept] - times_s[kept][0],
        values / (2 * np.pi) if is_phase else values,
        is_phase,
        f"the {column or 'phase'} in a Varian .vxp file" + _dropped(kept),
        Patient(header.get("patient_id", "").strip()),
    )
