"""The sum and the trend of several fractions' adaptations."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from protonverify.core.errors import InputError, require_readable_version
from protonverify.core.patient import same_patient
from protonverify.core.plan import Plan
from protonverify.core.progress import track
from protonverify.core.sampling import resample
from protonverify.core.structures import Structures
from protonverify.core.volume import Dose, DoseKind
from protonverify.io.protocol import Protocol
from protonverify.io.results import FORMAT_VERSION, RESULT_FILE, Result
from protonverify.io.volumes import read_dose
from protonverify.reports.html import Report, Table
from protonverify.reports.plots import Curve, Plot, save_plots
from protonverify.workflows.adaptation import ON_PLANNING_FILES
from protonverify.workflows.assessment import Assessor, scaled, verdict
from protonverify.workflows.assessment_report import course_tables, dvh_plot, structure_table, verdict_of
from protonverify.workflows.compare import Comparison, ComparisonSettings, histograms_of
from protonverify.workflows.report import plan_facts, save_report


@dataclass(frozen=True, eq=False)
class Fraction:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, plan: Plan) -> "Fraction":
        try:
            record = json.loads((folder / RESULT_FILE).read_bytes())
            require_readable_version(folder, record["format_version"], FORMAT_VERSION)
            number, uid, validation = (record[key] for key in ("fraction", "plan_uid", "validation"))
        except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise InputError(f"{folder} is not a result of adapt with a dose to sum.") from error
        if uid != plan.uid:
            raise InputError(f"{folder} is of another plan. Sum the fractions of one plan.")
        if validation:
            raise InputError(f"{folder} was compared with a reference. Run it again against planning.")
        if number is None:
            raise InputError(f"{folder} states no fraction. Run it again with the fraction's number.")
        return cls(folder, record)

    @property
    def number(self) -> int:
        return self.record["fraction"]


def sum_course(
    result: Result,
    folders: list[Path],
    plan: Plan,
    structures: Structures,
    protocol: Protocol,
    settings: ComparisonSettings,
) -> None:
    """On the planned anatomy. The course is projected as if the other fractions were like these."""
    same_patient({"structures": structures.patient, "plan": plan.patient})
    fractions = sorted((Fraction.read(folder, plan) for folder in folders), key=lambda one: one.number)
    numbers = [one.number for one in fractions]
    if len(set(numbers)) < len(numbers) or len(numbers) > plan.fractions:
        raise InputError(
            f"The results are of the fractions {numbers}; expected each of {plan.fractions} once at most."
        )
    grid = read_dose(folders[0] / ON_PLANNING_FILES[0]).grid
    assessor = Assessor.of(protocol, structures, grid, plan.fractions, validating=False)
    structures, roles = assessor.roles.added_to(structures, grid), assessor.roles.names
    with_role = Structures({name: structures.masks[name] for name in roles.values()})
    totals: list[Dose] = []
    trend = []
    for fraction in track("Summing fractions", fractions):
        doses = [resample(read_dose(fraction.folder / name), grid, 0) for name in ON_PLANNING_FILES]
        trend.append(_trend_entry(fraction, doses, with_role, roles))
        totals = (
            [a.with_values(a.values + b.values) for a, b in zip(totals, doses, strict=True)]
            if totals
            else doses
        )
    # Part of a course is neither one fraction nor all of them.
    kind = DoseKind("rbe", "course" if len(numbers) == plan.fractions else None, "gy")
    planned, delivered = (replace(total, kind=kind) for total in totals)
    summed = Comparison.of(planned, delivered, settings, structures)
    summed.save_with_doses(result.folder / "dose")

    entries, course_checks = assessor.course(scaled(summed.histograms, plan.fractions / len(numbers)))
    gamma = assessor.gamma_check(summed.gamma_title, summed.agreement.metrics)
    checks = [gamma, *assessor.target_checks(summed.histograms), *course_checks]
    doubts = [
        f"Fraction {one.number} was marked for review."
        for one in fractions
        if one.record["verdict"]["outcome"] != "pass"
    ]
    result.record["engine"] = fractions[-1].record["engine"]
    result.record.update(
        entries,
        metrics=summed.metrics,
        trend=trend,
        verdict=verdict(checks, doubts + assessor.warnings(summed.histograms)),
    )
    save_report(result, _report(result, plan, summed))


def _trend_entry(
    fraction: Fraction, doses: list[Dose], structures: Structures, roles: dict[str, str]
) -> dict[str, Any]:
    record, histograms = fraction.record, histograms_of(doses, [structures] * 2)
    judged = record.get("accumulated") or record["metrics"]["average"]
    points = {}
    for role, name in roles.items():
        point, title = ("d98_gy", "D98") if role in ("target", "gtv") else ("mean_gy", "mean")
        if name in histograms:
            points[f"{name} {title}"] = [one.summary().get(point) for one in histograms[name]]
    return {
        "fraction": fraction.number,
        "verdict": record["verdict"]["outcome"],
        "gamma_pass_percent": judged["dose"]["gamma_pass_percent"],
        "planned_and_delivered_gy": points,
    }


def _report(result: Result, plan: Plan, summed: Comparison) -> Report:
    record, trend = result.record, result.record["trend"]
    numbers, titles = [one["fraction"] for one in trend], list(trend[0]["planned_and_delivered_gy"])
    curves = [
        Curve(label, numbers, [one["planned_and_delivered_gy"][title][side] for one in trend], n, style)
        for n, title in enumerate(titles)
        for side, (label, style) in enumerate((("", "dashed"), (title, "marked")))
    ]
    passing = Curve("", numbers, [one["gamma_pass_percent"] for one in trend], 0, "marked")
    plots = [
        Plot("Gamma against planning", ("Fraction", "Passing, %"), [passing]),
        Plot("Dose of each fraction", ("Fraction", "Gy (RBE)"), curves),
        dvh_plot("Summed dose", summed.histograms, record["roles"], "Gy (RBE)"),
    ]
    save_plots(result.folder / "figure.png", [plot for plot in plots if plot.curves], 2)
    rows = [
        [
            one["fraction"],
            one["gamma_pass_percent"],
            *(dose for pair in one["planned_and_delivered_gy"].values() for dose in pair[::-1]),
            one["verdict"] == "pass",
        ]
        for one in trend
    ]
    header = ["Fraction", "Gamma, %", *(t + suffix for t in titles for suffix in ("", " (ref.)")), "Verdict"]
    basis = f"projected from {len(numbers)} of {plan.fractions} fractions"
    note = f"Gamma and D98 are of the sum. Organs, NTCP and goals are for the whole course, {basis}."
    return Report(
        "Course so far",
        plan_facts(plan) | {"Fractions": ", ".join(map(str, numbers)), "Contours": "those of planning"},
        verdict_of(record, "The summed dose agrees with the plan within every tolerance.", note),
        record["verdict"]["warnings"],
        {
            "Solid is delivered and dashed is planned, both on the planned anatomy.": result.folder
            / "figure.png"
        },
        [
            Table("Trend", header, rows, "Gy (RBE) in each fraction."),
            structure_table("Summed dose", record["metrics"]["structures"], "Gy (RBE) in these fractions."),
            *course_tables(record, basis),
        ],
    )
