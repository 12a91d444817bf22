"""Recalculating a plan on the day's anatomy, and comparing that with the truth or with planning."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.cbct.geometry import Scan
from protonverify.core.patient import same_patient
from protonverify.core.plan import Plan
from protonverify.core.progress import stage, track
from protonverify.core.sampling import resample_mask
from protonverify.core.structures import Structures
from protonverify.core.volume import EXHALE_PHASE, Dose, PhaseSeries, Volume
from protonverify.io.results import Result
from protonverify.io.volumes import write_volume
from protonverify.metrics.agreement import DoseAgreement, compare_doses, compare_images
from protonverify.metrics.gamma import GammaCriterion
from protonverify.reports.figures import Panel, dose_panels, save_figure
from protonverify.workflows import cbct, dose
from protonverify.workflows.compare import structure_doses
from protonverify.workflows.sct import synthesise_ct


@dataclass(frozen=True)
class AdaptSettings:
    reconstruction: cbct.ReconstructionSettings = field(default_factory=cbct.ReconstructionSettings)
    calculation: dose.DoseSettings = field(default_factory=dose.DoseSettings)
    gamma: GammaCriterion = field(default_factory=GammaCriterion)


@dataclass(frozen=True, eq=False)
class Recalculation:
    """One phase, or the average."""

    cbct: Volume
    synthetic_ct: Volume
    reference_ct: Volume
    dose: Dose
    reference_dose: Dose
    agreement: DoseAgreement
    metrics: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Adaptation:
    scanned: cbct.ScannedSeries
    synthetic: cbct.ScannedSeries
    recalculations: dict[str, Recalculation]
    reference_name: str
    plan: Plan
    weights: dict[str, Any]

    def save(self, result: Result) -> None:
        self.scanned.save(result.folder / "cbct")
        self.synthetic.save(result.folder / "sct")
        for name, one in self.recalculations.items():
            parts = {"dose": one.dose, "reference_dose": one.reference_dose, "gamma": one.agreement.gamma}
            for part, volume in parts.items():
                (result.folder / part).mkdir(exist_ok=True)
                finite = volume.with_values(np.nan_to_num(volume.values, nan=-1))
                write_volume(result.folder / part / f"{name}.nrrd", finite)
        self._draw(result.folder / "figure.png")
        result.record["engine"] |= cbct.ENGINE | dose.ENGINE
        result.record["weights"] = self.weights
        result.record["compared_with"] = self.reference_name
        result.record["metrics"] |= {name: one.metrics for name, one in self.recalculations.items()}

    def _draw(self, path: Path) -> None:
        series = self.synthetic.series
        name = series.names[series.nearest_index(EXHALE_PHASE)]
        shown, field = self.recalculations[name], self.synthetic.field
        errors_hu = [shown.metrics[part]["mae_hu"] for part in ("cbct", "sct")]
        images = [
            Panel(self.reference_name.capitalize(), shown.reference_ct, "ct"),
            Panel(f"4D-CBCT: MAE {errors_hu[0]:.0f} HU", shown.cbct, "ct"),
            Panel(f"Synthetic CT: MAE {errors_hu[1]:.0f} HU", shown.synthetic_ct, "ct", outline=field),
            Panel("Difference", shown.synthetic_ct, "ct difference", minus=shown.reference_ct, outline=field),
        ]
        doses = dose_panels(
            {
                f"Dose on the {self.reference_name}": shown.reference_dose,
                "Dose on the synthetic CT": shown.dose,
            },
            shown.agreement.gamma,
            shown.agreement.caption,
            shown.reference_ct,
        )
        title = f"Synthetic CT against the {self.reference_name}, {name.replace('_', ' ')}"
        save_figure(path, title, [images, doses], self.plan.beams[0].isocentre_mm, ("axial", "coronal"))


def adapt(
    scan: Scan,
    planning: PhaseSeries,
    plan: Plan,
    structures: Structures,
    settings: AdaptSettings,
    reference: PhaseSeries | None = None,
    weights: Path | None = None,
) -> Adaptation:
    """The whole plan is calculated on each phase and on the average; no dose is accumulated.

    Each is compared with the nearest phase of `reference`, taken as it is, or else of the planning 4D-CT.
    The structures stay where they were drawn.
    """
    against = reference or planning
    same_patient(
        {
            "scan": scan.patient,
            "planning 4D-CT": planning.volumes[0].patient,
            "reference": against.volumes[0].patient,
            "plan": plan.patient,
            "structures": structures.patient,
        }
    )
    grid = planning.grid.with_spacing(settings.calculation.voxel_mm)
    # The reference doses come first, so that a plan which does not fit is refused before the long part.
    count = settings.reconstruction.phases
    reference_cts = [*(against.nearest(n / count) for n in range(count)), against.average()]
    reference_doses = [
        dose.calculate_dose(ct, plan, settings.calculation, grid)
        for ct in track("Dose on the reference", reference_cts)
    ]
    scanned = cbct.reconstruct_cbct(scan, planning, settings.reconstruction)
    synthetic, card = synthesise_ct(scanned, planning, weights)
    unseen = ~resample_mask(synthetic.field, grid)

    recalculations = {}
    cbcts, cts = scanned.series.with_average(), synthetic.series.with_average()
    for name, reference_ct, reference_dose in track(
        "Dose on the synthetic CT", list(zip(cts, reference_cts, reference_doses, strict=True))
    ):
        todays = dose.calculate_dose(cts[name], plan, settings.calculation, grid)
        with stage("Comparing"):
            agreement = compare_doses(reference_dose, todays, settings.gamma)
            metrics = {
                "cbct": compare_images(reference_ct, cbcts[name], synthetic.field),
                "sct": compare_images(reference_ct, cts[name], synthetic.field),
                "dose": agreement.metrics,
                "dose_outside_scan_percent": float(100 * todays.values[unseen].sum() / todays.values.sum()),
                "structures": structure_doses(reference_dose, todays, structures),
            }
        recalculations[name] = Recalculation(
            cbcts[name], cts[name], reference_ct, todays, reference_dose, agreement, metrics
        )
    return Adaptation(
        scanned, synthetic, recalculations, "reference CT" if reference else "planning CT", plan, card
    )


def headline(record: dict[str, Any]) -> dict[str, str]:
    """A line for each phase of a saved adaptation."""
    return {"compared with": record["compared_with"]} | {
        name: f"MAE {one['sct']['mae_hu']:.1f} HU (CBCT {one['cbct']['mae_hu']:.1f}), "
        f"gamma {one['dose']['gamma_pass_percent']:.1f}% pass, "
        f"{one['dose_outside_scan_percent']:.1f}% of the dose outside the scan"
        for name, one in record["metrics"].items()
    }
