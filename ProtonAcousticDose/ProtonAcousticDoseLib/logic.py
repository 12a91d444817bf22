"""From a plan, a dose or recorded RF to the measured dose and its comparison."""

from dataclasses import astuple
from typing import Any, ClassVar

from ProtonAcousticDoseLib.probe import add_probe, move_probe, pose_of, show_handles
from protonverify.acoustics.probe import Pose, Probe
from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.structures import centroid_mm
from protonverify.io.images import read_image
from protonverify_slicer import display
from protonverify_slicer.charts import add_charts, add_table, dvh_title
from protonverify_slicer.logic import Logic, SharedParameters
from protonverify_slicer.parameters import Reference, Setting, numbers_in
from protonverify_slicer.records import add_rf, export_rf, isocentre_mm, recording_of
from protonverify_slicer.scene import Node, filed
from protonverify_slicer.segmentations import mask_of, segment_ids
from protonverify_slicer.views import View, show_views
from protonverify_slicer.volumes import (
    add_volume,
    centre_mm,
    cropped,
    dose_unit,
    export_ct,
    export_dose,
    highest,
)
from protonverify_slicer.work import Work

_STANDARD = {"iterations": 4, "engine": "fast", "dose_engine": "monte-carlo"}
_ROWS = {
    "gamma_pass_percent": "Gamma pass, %",
    "compared_percent": "Dose region measured, %",
    "rmse_gy": "RMSE, Gy",
    "rmse": "RMSE, of maximum",
    "me_gy": "Reference - measured, Gy",
    "dice_50": "Dice, 50% isodose",
    "dice_90": "Dice, 90% isodose",
}


class AcousticParameters(SharedParameters):
    start = Setting("plan", ("target", "plan", "dose", "rf"))
    ct = Reference("CT", export_ct)
    dose = Reference("dose", export_dose)
    rf = Reference("RF", export_rf)
    probe = Reference()
    gantry_deg = Setting("90, 270")
    engine = Setting("fast", ("fast", "kwave"))
    beam = Setting("")
    other_gantry_deg = Setting("")
    snr_db = Setting(10.0)
    iterations = Setting(4)
    normalise = Setting(False)

    measured_dose = Reference("measured dose", export_dose)
    pressure = Reference()
    difference = Reference()
    gamma = Reference()


class ProtonAcousticDoseLogic(Logic):
    """Stages: plan, dose (of one fraction), simulate (RF), reconstruct, compare.

    logic = ProtonAcousticDoseLogic()
    logic.load_sample()
    logic.parameters.snr_db = 20
    logic.apply()
    print(logic.parameters.metrics["gamma_pass_percent"], logic.parameters.measured_dose.GetName())
    """

    parameters_class = AcousticParameters
    stages = ("plan", "dose", "simulate", "reconstruct", "compare")
    presets: ClassVar = {
        "Standard (about 1 min)": _STANDARD,
        "Pencil beam (about 25 s)": _STANDARD | {"dose_engine": "pencil"},
        "10 iterations (about 80 s)": _STANDARD | {"iterations": 10},
        "k-Wave (about 25 min)": _STANDARD | {"engine": "kwave"},
    }

    @property
    def patient_node(self) -> Node | None:
        return self.parameters.ct

    def stages_to_apply(self) -> list[str]:
        parameters = self.parameters
        if not parameters.ct:
            raise InputError("Choose the CT first.")
        if parameters.start != "rf":
            return list(self.stages[("target", "plan", "dose").index(parameters.start) :])
        if parameters.dose:
            return ["reconstruct", "compare"]
        return ["dose", "reconstruct", "compare"] if parameters.plan else ["reconstruct"]

    def place_probe(self) -> Node:
        """At the perineum, looking at the target, or else at the plan's isocentre or the CT's centre."""
        with filed(self.patient_node):
            probe = self._probe_at(self._usual_pose())
        self.parameters.probe = probe
        return probe

    def _usual_pose(self) -> Pose:
        parameters = self.parameters
        segment_id = segment_ids(parameters.structures).get(parameters.target)
        if segment_id and (target := mask_of(parameters.structures, segment_id)):
            return Pose.transperineal(centroid_mm(target))
        if not (parameters.plan or parameters.ct):
            raise InputError("Choose the CT first.")
        return Pose.transperineal(
            isocentre_mm(parameters.plan) if parameters.plan else centre_mm(parameters.ct)
        )

    def _probe_at(self, pose: Pose) -> Node:
        if probe := self.parameters.probe:
            move_probe(probe, pose)
        return probe or add_probe(pose)

    def _add_sample(self, work: Work) -> None:
        def load(_: dict[str, Any], values: dict[str, Any]) -> None:
            structures = values["structures"]
            target = mask_of(structures, segment_ids(structures)[values["target"]])
            assert target
            values.update(start="plan", probe=add_probe(Pose.transperineal(centroid_mm(target))))

        self._add_phantom(work, "pelvis", "ct", load)

    def _add_plan(self, work: Work) -> None:
        self._add_planning(work, work.file("ct"))

    def _add_dose(self, work: Work) -> None:
        options = {
            "ct": work.file_if_any("ct"),
            **self._dose_options(work),
            "engine": self.parameters.dose_engine,
        }
        options["beam"] = self.parameters.beam.strip() or None
        options["gantry"] = numbers_in(self.parameters.other_gantry_deg, "gantry angles") or None
        path = work.makes("dose", "dose.nrrd")

        def load(outcome: dict[str, Any], values: dict[str, Any]) -> None:
            node = add_volume(read_image(path), "Planned dose")
            values.update(_NO_COMPARISON, dose=display.show_as_dose(node, outcome["maximum"]))

        work.add(["dose"], {**options, "per_fraction": True, "out": path}, 2 + self._dose_seconds(2), load)

    def _add_simulate(self, work: Work) -> None:
        parameters = self.parameters
        options = {"ct": work.file("ct"), "dose": work.file("dose"), "engine": self._engine()}
        pose = pose_of(parameters.probe) if parameters.probe else self._usual_pose()
        options |= {
            "pose": [number for part in astuple(pose) for number in part],
            "snr_db": parameters.snr_db,
        }
        path = work.makes("rf", "rf.h5")

        def load(_: dict[str, Any], values: dict[str, Any]) -> None:
            values.update(_NO_COMPARISON, rf=add_rf(path, "Simulated RF"), measured_dose=None, pressure=None)
            values.update(probe=self._probe_at(pose))

        typical_s = 3 if parameters.engine == "fast" else 1400
        work.add(["acoustic", "simulate"], {**options, "seed": parameters.seed, "out": path}, typical_s, load)

    def _add_reconstruct(self, work: Work) -> None:
        options = {"ct": work.file("ct"), "rf": work.file("rf"), "iterations": self.parameters.iterations}
        folder = work.makes("measured_dose", "measured/dose.nrrd").parent

        def load(outcome: dict[str, Any], values: dict[str, Any]) -> None:
            dose, metrics = add_volume(read_image(folder / "dose.nrrd"), "Measured dose"), outcome["metrics"]
            pressure = add_volume(cropped(read_image(folder / "pressure.nrrd")), "Initial pressure")
            values.update(
                _NO_COMPARISON,
                measured_dose=display.show_as_dose(dose, highest(dose)),
                pressure=display.show_as_pressure(pressure),
                metrics=metrics,
                summary=f"The dose fits the RF with a correlation of {metrics['rf_correlation']:.2f}.",
            )
            if (
                "rf" in work.inputs
            ):  # it was recorded at its own pose, wherever the plane has been dragged since
                values.update(probe=self._probe_at(recording_of(work.inputs["rf"]).pose))

        work.add(
            ["acoustic", "reconstruct"], {**options, "out": folder}, 3 + 2.5 * options["iterations"], load
        )

    def _add_compare(self, work: Work) -> None:
        parameters, folder = self.parameters, work.folder / "comparison"
        doses = [work.file("dose"), work.file("measured_dose")]
        unscaled = "rf" in work.inputs and not recording_of(work.inputs["rf"]).sensitivity_per_pa
        normalise, criterion = parameters.normalise or unscaled, self._gamma_title()
        options = {
            "structures": work.file_if_any("structures"),
            "normalise": normalise,
            **self._gamma_options(),
        }

        def load(outcome: dict[str, Any], values: dict[str, Any]) -> None:
            now = work.inputs | values
            if not normalise:  # one scale, so that equal colours are equal doses
                display.show_as_dose(now["measured_dose"], highest(now["dose"]))
            gamma, difference = (
                add_volume(display.read_map(folder / f"{name}.nrrd"), name.capitalize())
                for name in ("gamma", "difference")
            )
            values.update(
                gamma=display.show_as_gamma(gamma),
                difference=display.show_as_difference(difference),
                charts=add_charts(
                    folder, "relative" if normalise else dose_unit(now["dose"]), now.get("structures")
                ),
                table=_metrics_table(outcome),
                metrics=values.get("metrics", {}) | outcome,
                summary=f"{criterion}: {outcome['gamma_pass_percent']:.1f}% pass inside the imaged box"
                + (", each dose scaled to its maximum. " if normalise else ". ")
                + values.get("summary", ""),
            )

        work.add(["compare", "dose", *doses], {**options, "out": folder}, 2, load)

    def _add_export(self, work: Work) -> None:
        """RTDOSE cannot mark what was not measured, so only the calculated dose is written."""
        self._add_exporting(work, ["--dose", work.file("dose")])

    def show_probe(self) -> None:
        """From the side and from the feet, with its handles."""
        parameters = self.parameters
        show_handles(parameters.probe, True)
        if parameters.ct:
            view = View("Probe", parameters.ct, parameters.dose)
            show_views([view, view], self._aim_mm(), 340, ("Sagittal", "Axial"))

    def show(self) -> None:
        parameters = self.parameters
        ct = parameters.ct
        show_handles(parameters.probe, False)  # they would lie over the dose in every slice
        measured = View("Measured", ct, parameters.measured_dose)
        if not (ct and parameters.measured_dose):
            self.show_probe()
        elif not parameters.gamma:
            show_views([measured, View("Pressure", ct, parameters.pressure)], self._aim_mm(), 240)
        else:
            maps = [
                View("Difference", ct, parameters.difference, 0.85),
                View("Gamma", ct, parameters.gamma, 0.85),
            ]
            views = [View("Reference", ct, parameters.dose), measured, *maps]
            show_views(views, self._aim_mm(), 240, (), parameters.charts, parameters.table)

    def _aim_mm(self) -> Array:
        probe = self.parameters.probe
        return Probe().box(pose_of(probe)).centre_mm if probe else centre_mm(self.parameters.ct)


# A new dose or RF outdates whatever was compared before.
_NO_COMPARISON: dict[str, Any] = {
    "gamma": None,
    "difference": None,
    "table": None,
    "charts": [],
    "metrics": {},
    "summary": "",
}


def _metrics_table(compared: dict[str, Any]) -> Node:
    rows = [[title, compared[name], None] for name, title in _ROWS.items() if name in compared]
    rows += [
        [f"{name} {title}", value, doses["reference"].get(point)]
        for name, doses in compared["structures"].items()
        for point, value in doses["evaluated"].items()
        if (title := dvh_title(point))
    ]
    return add_table("Metrics", ["Quantity", "Measured", "Reference"], rows)
