"""The parts that the reports of a fraction and of a course share."""

from typing import Any

import numpy as np

from protonverify.metrics.dvh import DoseVolumeHistogram
from protonverify.reports.html import Table, Verdict
from protonverify.reports.plots import Curve, Plot
from protonverify.workflows.compare import DVH_POINTS, ROLES, Histograms

PLOTTED_STRUCTURES = 8
_POINTS = {"volume_cc": "Volume, cc", "d98_gy": "D98", "mean_gy": "Mean", "d0.03cc_gy": "D0.03cc"}


def verdict_of(record: dict[str, Any], passed: str, note: str) -> Verdict:
    """`passed` is what a pass means."""

    def limits(low: float | None, high: float | None) -> str:
        return (
            f"at most {high:g}"
            if low is None
            else f"at least {low:g}"
            if high is None
            else f"within ±{high:g}"
        )

    checks = record["verdict"]["checks"]
    rows = [
        [c["name"], "unknown" if c["value"] is None else c["value"], limits(c["low"], c["high"]), c["passed"]]
        for c in checks
    ]
    failed = sum(not one["passed"] for one in checks)
    statement = f"Outside tolerance in {failed} of {len(checks)} checks." if failed else passed
    return Verdict(
        not failed, statement, Table("Checks", ("Check", "Value", "Tolerance", "Result"), rows, note)
    )


def structure_table(title: str, structures: dict[str, Any], note: str) -> Table:
    levels = {
        k: k.upper().replace("_PERCENT", ", %")
        for one in structures.values()
        for k in one["evaluated"]
        if k.startswith("v") and k.endswith("_percent")
    }
    points = _POINTS | levels
    header = [f"{name}{suffix}" for name in points.values() for suffix in ("", " (ref.)")]
    rows = [
        [name, *(one[side].get(point) for point in points for side in ROLES[::-1])]
        for name, one in structures.items()
    ]
    if any("outside_dose_percent" in side for one in structures.values() for side in one.values()):
        note += " A structure that reaches beyond the dose grid has no figures."
    return Table(title, ["Structure", *header], rows, note)


def course_tables(record: dict[str, Any], basis: str) -> list[Table]:
    """`basis` says how the course's dose was estimated."""
    goals = [[g["goal"], g["structure"], g["evaluated"], g["reference"], g["met"]] for g in record["goals"]]
    models = [
        [
            name,
            one.get("evaluated"),
            one.get("reference"),
            f"Not calculated; needs {', '.join(one['missing'])}." if one["missing"] else one["source"],
        ]
        for name, one in record["ntcp_percent"].items()
    ]
    factors = ", ".join(f"{name} = {value:g}" for name, value in record["factors"].items()) or "none"
    return [
        structure_table("Whole course", record["course"], f"Gy (RBE), {basis}."),
        Table("Clinical goals", ("Goal", "Structure", "Value", "Reference", "Result"), goals),
        Table("NTCP", ("Model", "NTCP, %", "Reference, %", "Source"), models, f"Factors given: {factors}."),
        Table("Roles", ("Role", "Structure"), list(record["roles"].items())),
    ]


def dose_axis(histograms: list[DoseVolumeHistogram]) -> Any:
    return np.linspace(0, 1.05 * max((one.doses_gy[-1] for one in histograms), default=1), DVH_POINTS)


def dvh_plot(title: str, histograms: Histograms, roles: dict[str, str], unit: str) -> Plot:
    """Structures with a role, and then those with the most dose."""
    whole = {name: pair for name, pair in histograms.items() if all(one.is_whole for one in pair)}
    names = sorted(whole, key=lambda name: (name not in roles.values(), -whole[name][0].doses_gy.mean()))
    doses_gy = dose_axis([one for pair in whole.values() for one in pair])
    curves = [
        Curve(label, doses_gy, histogram.percent_receiving(doses_gy), n, style)
        for n, name in enumerate(names[:PLOTTED_STRUCTURES])
        for histogram, label, style in zip(whole[name], ("", name), ("dashed", "line"), strict=True)
    ]
    return Plot(title, (f"Dose, {unit}", "Volume, %"), curves)
