"""The study's scores as the paper's table and box plots, and as tables for verification."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from protonverify.io.results import Result
from protonverify.io.tables import write_rows
from protonverify.reports.html import Cell, Report, Table
from protonverify.reports.plots import BoxPlot, save_plots
from protonverify.workflows.report import save_report
from protonverify.workflows.study import GAMMAS, USUAL_SNR_DB, Row

# With the paper's figure for each.
_TABLE_2 = {
    "pressure_rmse": ("Pressure RMSE", 0.062),
    "rmse": ("Dose RMSE", 0.046),
    **{
        f"dice_{level}": (f"{level}% Dice", paper)
        for level, paper in ((90, 0.923), (75, 0.932), (50, 0.940), (25, 0.963), (10, 0.966))
    },
    **{
        f"gamma_{percent}_{mm}": (f"Gamma {percent}%/{mm} mm, %", paper)
        for (percent, mm), paper in zip(GAMMAS, (93.3, 91.89, 97.34, 96.72), strict=True)
    },
}
_VERIFIED = {
    "rmse": "Dose RMSE",
    "gamma_2_2": "Gamma 2%/2 mm, %",
    "shift_error_mm": "Shift error, mm",
    "range_error_mm": "Range error of the worse beam, mm",
    "balance_error_percent": "Beam-to-beam output error, %",
    "output_error_percent": "Output error against the baseline, %",
    "output_covered": "Absolute outputs inside their interval, %",
    "shift_covered": "Shifts inside their interval, %",
    "range_covered": "Ranges inside their interval, %",
    "seconds": "From RF to verdict, s",
}
_SLOPES = {"Slope, posterior shift": [0], "Slope, superior shift": [1], "Slope, range": [2, 3]}
_CAVEAT = (
    "All RF is simulated, with sound speed 1% off, Grueneisen values 10% off and the anatomy 1 mm off. "
    "The paper had 12 real test patients; this has {}."
)


def _groups(rows: list[Row]) -> dict[str, list[Row]]:
    usual = [row for row in rows if row["kind"] != "realistic"]
    groups = {"all": usual}
    for row in usual:
        groups.setdefault("phantoms" if row["anatomy"].startswith("phantom") else row["anatomy"], []).append(
            row
        )
    groups["realistic"] = [row for row in rows if row["kind"] == "realistic"]
    return {name: group for name, group in groups.items() if group}


def _by_variant(rows: list[Row]) -> dict[str, dict[str, list[Row]]]:
    return {
        name: _groups([row for row in rows if row["variant"] == name])
        for name in dict.fromkeys(row["variant"] for row in rows)
    }


def _statistics(rows: list[Row], keys: Any) -> dict[str, dict[str, float]]:
    columns = {key: [row[key] for row in rows if key in row] for key in keys}
    measures: dict[str, Any] = {"mean": np.mean, "deviation": np.std, "least": np.min, "most": np.max}
    return {
        key: {name: float(of(values)) for name, of in measures.items()}
        for key, values in columns.items()
        if values
    }


def _without_plan(rows: list[Row]) -> dict[str, Any]:
    found, true = (np.array([row[key] for row in rows]) for key in ("found_mm", "true_mm"))
    slopes = {
        name: float(np.polyfit(true[:, axes].ravel(), found[:, axes].ravel(), 1)[0])
        for name, axes in _SLOPES.items()
        if len(rows) > 2
    }
    return {
        "deliveries": len(rows),
        **_statistics(rows, [*_TABLE_2, "dropped_beam_output", "correlation"]),
        "with_another_cases_rf": _statistics([row["others"] for row in rows], _TABLE_2),
        "slopes": slopes,
    }


def _with_plan(rows: list[Row]) -> dict[str, Any]:
    erring = [row for row in rows if row["kind"] in ("random", "realistic")]
    verdicts: dict[str, Counter[str]] = {}
    for row in rows:
        for kind, verdict in {row["kind"]: row["verdict"], **row.get("controls", {})}.items():
            verdicts.setdefault(kind, Counter())[verdict] += 1
    return {"deliveries": len(erring), **_statistics(erring, _VERIFIED), "verdicts": verdicts}


def _spread(scores: dict[str, Any], key: str, worst: bool = False) -> Cell:
    if key not in scores:
        return None
    one, digits = scores[key], 3 if scores[key]["most"] < 1.0001 and "_mm" not in key else 2
    if worst:
        return f"{one['mean']:.{digits}f} ({one['least']:.{digits}f} to {one['most']:.{digits}f})"
    return f"{one['mean']:.{digits}f} ± {one['deviation']:.{digits}f}"


def _tables(metrics: dict[str, Any]) -> Iterator[Table]:
    for variant, groups in metrics["without_plan"].items():
        first = next(iter(groups.values()))
        header = [
            "Score",
            *(f"{name} ({one['deliveries']})" for name, one in groups.items()),
            "Another case's RF",
            "Paper",
        ]
        rows = [
            [
                title,
                *(_spread(one, key) for one in (*groups.values(), first["with_another_cases_rf"])),
                f"{paper:g}",
            ]
            for key, (title, paper) in _TABLE_2.items()
        ]
        rows += [
            [name, *(one["slopes"].get(name) for one in groups.values()), None, None] for name in _SLOPES
        ]
        rows += [
            [
                "A dropped beam's share of the output",
                *(_spread(one, "dropped_beam_output") for one in groups.values()),
                None,
                None,
            ]
        ]
        note = f"At {USUAL_SNR_DB:g} dB, each volume scaled to its maximum. The other case has the same plan."
        yield Table(f"Without the plan, {variant}", header, rows, note)
    for variant, groups in metrics["with_plan"].items():
        header = ["Score", *(f"{name} ({one['deliveries']})" for name, one in groups.items())]
        rows = [
            [title, *(_spread(one, key, True) for one in groups.values())] for key, title in _VERIFIED.items()
        ]
        for kind in dict.fromkeys(kind for one in groups.values() for kind in one["verdicts"]):
            counts = (one["verdicts"].get(kind, {}) for one in groups.values())
            rows.append(
                [
                    f"Verdicts: {kind}",
                    *(", ".join(f"{n} {name}" for name, n in one.items()) for one in counts),
                ]
            )
        yield Table(
            f"With the plan, {variant}", header, rows, "Scores are of the deliveries with random errors."
        )


def save_study(result: Result, reconstructed: list[Row], verified: list[Row]) -> None:
    usual = [row for row in reconstructed if row["snr_db"] == USUAL_SNR_DB]
    sweep = [
        row
        for row in reconstructed
        if row["variant"] == reconstructed[0]["variant"] and row["kind"] == "random"
    ]
    by_snr = {
        f"{snr:g}": [row for row in sweep if row["snr_db"] == snr]
        for snr in sorted({row["snr_db"] for row in sweep})
    }
    metrics = result.record["metrics"]
    for name, rows, summary in (("without_plan", usual, _without_plan), ("with_plan", verified, _with_plan)):
        metrics[name] = {
            variant: {group: summary(members) for group, members in groups.items()}
            for variant, groups in _by_variant(rows).items()
        }
    metrics["by_snr_db"] = {snr: _statistics(rows, _TABLE_2) for snr, rows in by_snr.items()}
    for name, rows in (("without_plan", reconstructed), ("with_plan", verified)):
        keys = [
            key
            for key in dict.fromkeys(key for row in rows for key in row)
            if not any(isinstance(row.get(key), dict | list) for row in rows)
        ]
        write_rows(result.folder / f"{name}.csv", keys, [[row.get(key) for key in keys] for row in rows])
    plots = [
        BoxPlot(title, "SNR, dB", {snr: [row[key] for row in rows] for snr, rows in by_snr.items()})
        for key, (title, _) in _TABLE_2.items()
    ]
    save_plots(figure := result.folder / "figure.png", plots, 4, 2.6)
    anatomies = dict.fromkeys(row["anatomy"] for row in verified)
    caveat = _CAVEAT.format(sum(not name.startswith("phantom") for name in anatomies))
    facts, figures = {"Anatomies": ", ".join(anatomies)}, {"Without the plan, against the noise": figure}
    save_report(
        result, Report("Proton-acoustic study", facts, None, [caveat], figures, list(_tables(metrics)))
    )


def headline(metrics: dict[str, Any]) -> dict[str, str]:
    without, with_plan = (next(iter(metrics[name].values()))["all"] for name in ("without_plan", "with_plan"))
    return {
        "without the plan": ", ".join(
            f"{_TABLE_2[key][0]}: {_spread(without, key)}" for key in ("rmse", "gamma_3_3")
        ),
        "with the plan": ", ".join(
            f"{_VERIFIED[key]}: {_spread(with_plan, key)}" for key in ("rmse", "shift_error_mm")
        ),
    }
