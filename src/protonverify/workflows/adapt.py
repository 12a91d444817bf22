"""Recalculating a plan on the day's anatomy, and comparing that with the truth or with planning."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from protonverify.cbct.geometry import Scan
from protonverify.core.patient import same_patient
from protonverify.core.plan import Plan
from protonverify.core.progress import stage, track
from protonverify.core.sampling import resample_mask
from protonverify.core.structures import Structures
from protonverify.core.volume import EXHALE_PHASE, PhaseSeries, Volume
from protonverify.io.results import Result
from protonverify.io.volumes import write_volume
from protonverify.metrics.agreement import compare_images
from protonverify.reports.figures import Panel, dose_panels, save_figure
from protonverify.workflows import dose
from protonverify.workflows.cbct import ReconstructionSettings, ScannedSeries, reconstruct_cbct
from protonverify.workflows.compare import Comparison, ComparisonSettings
from protonverify.workflows.prior import Prior
from protonverify.workflows.sct import completed, synthesise_ct


@dataclass(frozen=True)
class AdaptSettings:
    reconstruction: ReconstructionSettings = field(default_factory=ReconstructionSettings)
    calculation: dose.DoseSettings = field(default_factory=dose.DoseSettings)
    comparison: ComparisonSettings = field(default_factory=ComparisonSettings)


@dataclass(frozen=True, eq=False)
class Day:
    """The day's images. What is missing is made from the latest that is given."""

    scan: Scan | None = None
    cbct: ScannedSeries | None = None
    synthetic: ScannedSeries | None = None


@dataclass(frozen=True, eq=False)
class Recalculation:
    """One phase, or the average."""

    reference_ct: Volume
    comparison: Comparison
    metrics: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Adaptation:
    scanned: ScannedSeries | None
    synthetic: ScannedSeries
    recalculations: dict[str, Recalculation]
    reference_name: str
    plan: Plan
    weights: dict[str, Any] | None
    engine: dict[str, Any]

    def save(self, result: Result) -> None:
        if self.scanned:
            self.scanned.save(result.folder / "cbct")
        self.synthetic.save(result.folder / "sct")
        for name, one in self.recalculations.items():
            folder = result.folder / "dose" / name
            folder.mkdir(parents=True)
            write_volume(folder / "dose.nrrd", one.comparison.agreement.evaluated)
            write_volume(folder / "reference_dose.nrrd", one.comparison.agreement.reference)
            one.comparison.save(folder)
        self._draw(result.folder / "figure.png")
        result.record["engine"] |= self.engine
        result.record["weights"] = self.weights
        result.record["compared_with"] = self.reference_name
        result.record["metrics"] |= {name: one.metrics for name, one in self.recalculations.items()}

    def _draw(self, path: Path) -> None:
        series, field = self.synthetic.series, self.synthetic.field
        name, synthetic_ct = series.names[series.nearest_index(EXHALE_PHASE)], series.nearest(EXHALE_PHASE)
        shown = self.recalculations[name]
        agreement, reference_ct = shown.comparison.agreement, shown.reference_ct
        images = [
            Panel(self.reference_name[0].upper() + self.reference_name[1:], reference_ct, "ct"),
            Panel(
                f"Synthetic CT: MAE {shown.metrics['sct']['mae_hu']:.0f} HU",
                synthetic_ct,
                "ct",
                outline=field,
            ),
            Panel("Difference", synthetic_ct, "ct difference", minus=reference_ct, outline=field),
        ]
        if self.scanned:
            title = f"CBCT: MAE {shown.metrics['cbct']['mae_hu']:.0f} HU"
            images.insert(1, Panel(title, self.scanned.series.nearest(EXHALE_PHASE), "ct"))
        doses = {
            f"Dose on the {self.reference_name}": agreement.reference,
            "Dose on the synthetic CT": agreement.evaluated,
        }
        save_figure(
            path,
            f"Synthetic CT against the {self.reference_name}, {name.replace('_', ' ')}",
            [images, dose_panels(doses, agreement.gamma, agreement.caption, reference_ct)],
            self.plan.beams[0].isocentre_mm,
            ("axial", "coronal"),
        )


def adapt(
    day: Day,
    prior: Prior,
    plan: Plan,
    structures: Structures,
    settings: AdaptSettings,
    reference: PhaseSeries | None = None,
    weights: Path | None = None,
    site: dose.Site = dose.GENERIC_SITE,
) -> Adaptation:
    """The whole plan is calculated on each phase and on the average; no dose is accumulated.

    Each is compared with the nearest phase of `reference`, taken as it is, or else of the planning 4D-CT.
    The plan and structures stay where they were made. Overrides apply to both CTs, the outline to neither.
    """
    against, given = reference or prior.planning, day.synthetic or day.cbct
    same_patient(
        {
            "day's images": given.series.volumes[0].patient if given else cast(Scan, day.scan).patient,
            "planning 4D-CT": prior.planning.volumes[0].patient,
            "reference": against.volumes[0].patient,
            "structures": structures.patient,
            "plan": plan.patient,
        }
    )
    calculator = dose.DoseCalculator(plan, settings.calculation, site, structures.without_outline())
    grid = prior.planning.grid.with_spacing(settings.calculation.voxel_mm)
    # The reference doses come first, so that a plan which does not fit is refused before the long part.
    count = settings.reconstruction.phases
    phases = given.series.phases if given else [n / count for n in range(count)]
    reference_cts = [*map(against.nearest, phases), against.average()]
    reference_doses = [calculator.dose_on(ct, grid) for ct in track("Dose on the reference", reference_cts)]
    scanned, card = day.cbct, None
    if day.synthetic:
        synthetic = completed(day.synthetic, prior.aligned())
    else:
        scanned = scanned or reconstruct_cbct(cast(Scan, day.scan), prior, settings.reconstruction)
        synthetic, card = synthesise_ct(scanned, prior.aligned(), weights)
    unseen = ~resample_mask(synthetic.field, grid)

    recalculations = {}
    images = {part: one.series.with_average() for part, one in (("cbct", scanned), ("sct", synthetic)) if one}
    for name, reference_ct, reference_dose in track(
        "Dose on the synthetic CT", list(zip(images["sct"], reference_cts, reference_doses, strict=True))
    ):
        todays = calculator.dose_on(images["sct"][name], grid)
        with stage("Comparing"):
            comparison = Comparison.of(reference_dose, todays, settings.comparison, structures)
            metrics = {
                **{
                    part: compare_images(reference_ct, one[name], synthetic.field)
                    for part, one in images.items()
                },
                "dose": comparison.agreement.metrics,
                "dose_outside_scan_percent": float(100 * todays.values[unseen].sum() / todays.values.sum()),
                "structures": comparison.structure_doses(),
            }
        recalculations[name] = Recalculation(reference_ct, comparison, metrics)
    return Adaptation(
        scanned,
        synthetic,
        recalculations,
        "reference CT" if reference else "planning CT",
        plan,
        card,
        calculator.engine,
    )


def headline(record: dict[str, Any]) -> dict[str, str]:
    """A line for each phase of a saved adaptation."""
    return {"compared with": record["compared_with"]} | {
        name: f"MAE {one['sct']['mae_hu']:.1f} HU"
        + (f" (CBCT {one['cbct']['mae_hu']:.1f})" if "cbct" in one else "")
        + f", gamma {one['dose']['gamma_pass_percent']:.1f}% pass"
        + f", {one['dose_outside_scan_percent']:.1f}% of the dose outside the scan"
        for name, one in record["metrics"].items()
    }
