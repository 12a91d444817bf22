"""A verification's result folder: its doses, their comparison, and the report."""

from dataclasses import dataclass, field
from typing import Any

from protonverify.acoustics.tissue import TISSUES, Tissue
from protonverify.core.structures import Structures
from protonverify.core.volume import Volume
from protonverify.io.prepared import Prepared
from protonverify.io.results import Result
from protonverify.reports.figures import dose_panels, save_figure
from protonverify.reports.html import Report, Table, Verdict
from protonverify.reports.plots import save_plots
from protonverify.workflows.acoustic import save_measured
from protonverify.workflows.assessment_report import dvh_plot
from protonverify.workflows.compare import ComparisonSettings
from protonverify.workflows.delivery import BeamDoses
from protonverify.workflows.report import plan_facts, save_report
from protonverify.workflows.verification import Tolerances
from protonverify.workflows.verified_dose import VerifiedDose

_SCALES = {
    "baseline": "Gy, against a baseline fraction",
    "sensitivity": "Gy, from the probe's sensitivity and tabled Grueneisen values",
    "relative": "Relative",
}


@dataclass(frozen=True)
class VerificationSettings:
    tolerances: Tolerances = field(default_factory=Tolerances)
    comparison: ComparisonSettings = field(default_factory=ComparisonSettings)
    tissues: tuple[Tissue, ...] = TISSUES
    physical: bool = False  # otherwise RBE-weighted


def save_verification(
    result: Result,
    findings: dict[str, Any],
    prepared: Prepared,
    ct: Volume,
    beams: BeamDoses,
    structures: Structures,
    settings: VerificationSettings,
) -> None:
    """RF that the model cannot explain gives a report, but no dose."""
    result.record.update(findings, engine=beams.engine | {"waves": "fast"})
    facts, figures, tables = plan_facts(beams.plan), {}, []
    if "beams" in findings:
        verified = VerifiedDose.of(findings, beams, prepared.probe.box(prepared.pose), settings.physical)
        comparison = verified.comparison(settings.comparison, structures)
        agreement, folder = comparison.agreement, result.folder
        save_measured(folder, {"dose": verified.dose, "planned_dose": verified.planned}, ct.grid)
        comparison.save(folder)
        result.record["metrics"] = agreement.metrics | {"structures": comparison.structure_doses()}
        panels = dose_panels(
            {"Planned": verified.planned, "Delivered": verified.compared},
            agreement.gamma,
            agreement.caption,
            ct,
        )
        figures["One fraction. The dashed box is what the probe measures."] = path = folder / "figure.png"
        middle_mm, region_mm = beams.plan.beams[0].isocentre_mm, verified.dose.grid.corners_mm
        save_figure(path, "Delivered against planned dose", [panels], middle_mm, region_mm=region_mm)
        plot = dvh_plot("Planned (dashed) and delivered", comparison.histograms, {}, verified.dose.kind.unit)
        if plot.curves:
            figures["Structures that lie wholly inside the box."] = path = folder / "dvh.png"
            save_plots(path, [plot], 1)
        facts |= {
            "Dose scale": _SCALES[findings["output_relative_to"]],
            "Against the plan": agreement.caption,
        }
        tables = [_shift_table(findings), _beam_table(findings)]
    statement = " ".join(findings["reasons"]) or "The delivery is within every tolerance that can be checked."
    rows = [list(check.values()) for check in findings.get("checks", ())]
    checks = Table("Checks", ["Check", "Found", "± (95%)", "Tolerance", "Unit", "Result"], rows)
    verdict = Verdict(findings["verdict"] == "pass", statement, checks if rows else None, findings["verdict"])
    save_report(
        result,
        Report(
            "Proton-acoustic verification", facts, verdict, findings.get("not_checked", ()), figures, tables
        ),
    )


def _shift_table(findings: dict[str, Any]) -> Table:
    columns = (
        ("Left", "Posterior", "Superior"),
        findings["shift_mm"],
        findings["shift_interval_mm"],
        findings["anatomy_offset_mm"],
    )
    rows = [
        [name, "not observable" if within is None else shift, within, offset]
        for name, shift, within, offset in zip(*columns, strict=True)
    ]
    return Table(
        "Shift",
        ["Direction", "Delivered minus planned, mm", "± (95%), mm", "Anatomy heard minus CT, mm"],
        rows,
    )


def _beam_table(findings: dict[str, Any]) -> Table:
    titles = {
        "name": "Beam",
        "range_error_mm": "Range error, mm",
        "range_interval_mm": "± (95%), mm",
        "range_error_percent": "Range error, %",
        "output": "Output, of the planned",
        "output_interval": "± (95%)",
        "balance": "Balance: output, of the beams' mean",
    }
    return Table(
        "Beams", list(titles.values()), [[beam[key] for key in titles] for beam in findings["beams"]]
    )
