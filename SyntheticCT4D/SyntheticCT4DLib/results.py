"""The doses of a saved adaptation as sequences, plots and a table."""

from pathlib import Path
from typing import Any

from protonverify.core.volume import Volume
from protonverify.io.images import read_image
from protonverify.io.phases import phase_files
from protonverify.io.segments import read_segments
from protonverify_slicer import display
from protonverify_slicer.charts import add_charts, add_table, dvh_title
from protonverify_slicer.reports import add_checks, add_report, verdict_summary
from protonverify_slicer.scene import Node
from protonverify_slicer.segmentations import add_segmentation
from protonverify_slicer.series import add_sequence, nearest_file
from protonverify_slicer.volumes import add_volume, cropped, dose_unit, highest, read_as_stored

# New images outdate the doses that were calculated before.
NO_DOSES: dict[str, Any] = {
    **dict.fromkeys(
        (
            *(
                "shown_reference",
                "reference_dose",
                "todays_dose",
                "average_dose",
                "difference",
                "gamma",
                "table",
            ),
            *("accumulated_dose", "range_error", "contours", "day_structures", "checks", "report"),
        )
    ),
    "charts": [],
    "metrics": {},
    "summary": "",
}


def load_doses(
    folder: Path,
    record: dict[str, Any],
    reference_folder: Path,
    browser: Node,
    structures: Node | None,
    target: str,
    criterion: str,
) -> dict[str, Any]:
    """The new values of the parameters."""
    phases, files = phase_files(folder / "sct", (".nrrd",))
    metrics, against = record["metrics"], record["compared_with"]

    def read(name: str, part: str) -> Volume:
        path = folder / "dose" / name / f"{part}.nrrd"
        return cropped(read_image(path)) if part.endswith("dose") else display.read_map(path)

    def played(part: str, name: str) -> Node:
        return add_sequence(
            {p: read(file.stem, part) for p, file in zip(phases, files, strict=True)}, name, browser
        )

    reference_dose = played("reference_dose", f"Dose on the {against}")
    full_gy = highest(reference_dose)
    average_ct = add_volume(read_as_stored(folder / "sct" / "average.nrrd"), "Average synthetic CT")
    display.show_as_ct(average_ct, "thorax")
    average_dose = add_volume(read("average", "dose"), "Dose on the average synthetic CT")
    if (folder / "reference").exists():  # as it was registered
        reference_folder = folder / "reference"
    references = {phase: read_as_stored(nearest_file(reference_folder, phase)) for phase in phases}
    passed = [one["dose"]["gamma_pass_percent"] for one in metrics.values()]
    outside = max(one["dose_outside_scan_percent"] for one in metrics.values())
    judged = "accumulated" if "accumulated" in record else "average"
    accumulated = add_volume(read(judged, "dose"), "Accumulated dose") if judged == "accumulated" else None
    errors = {
        p: read_as_stored(folder / "images" / f.stem / "range_error_mm.nrrd")
        for p, f in zip(phases, files, strict=True)
    }
    contours = folder / "contours.seg.nrrd"
    return {
        "accumulated_dose": accumulated and display.show_as_dose(accumulated, full_gy),
        "range_error": display.show_as_range_error(add_sequence(errors, "Range error", browser)),
        "contours": add_segmentation(read_segments(contours), "Today's contours")
        if contours.exists()
        else None,
        "checks": add_checks(record),
        "report": add_report(folder, f"Fraction {record['fraction'] or 'report'}", "fraction"),
        "shown_reference": display.show_as_ct(
            add_sequence(references, f"Matching {against}", browser), "thorax"
        ),
        "reference_dose": display.show_as_dose(reference_dose, full_gy),
        "todays_dose": display.show_as_dose(played("dose", "Dose on the synthetic CT"), full_gy),
        "average_dose": display.show_as_dose(average_dose, full_gy),
        "difference": display.show_as_difference(played("difference", "Dose difference")),
        "gamma": display.show_as_gamma(played("gamma", "Gamma")),
        "charts": add_charts(folder / "dose" / judged, dose_unit(reference_dose), structures, f", {judged}"),
        "table": _metrics_table(metrics, target),
        "metrics": metrics,
        "summary": f"{criterion} against the {against}: {min(passed):.1f} to {max(passed):.1f}% pass. "
        f"{outside:.1f}% of the dose lies outside the scan, on planning anatomy.\n{verdict_summary(record)}",
    }


def _metrics_table(metrics: dict[str, Any], target: str) -> Node:
    columns: dict[str, tuple[str, ...]] = {
        "Gamma, %": ("dose", "gamma_pass_percent"),
        "sCT MAE, HU": ("sct", "mae_hu"),
        "CBCT MAE, HU": ("cbct", "mae_hu"),
    }
    for name in sorted(metrics["average"]["structures"], key=lambda name: name != target):
        for point in filter(dvh_title, metrics["average"]["structures"][name]["evaluated"]):
            columns[f"{name} {dvh_title(point)}"] = ("structures", name, "evaluated", point)
            columns[f"{name} {dvh_title(point)}, ref."] = ("structures", name, "reference", point)
    rows = [
        [
            name.replace("phase_", "") + "%" * (name != "average"),
            *(_at(one, keys) for keys in columns.values()),
        ]
        for name, one in metrics.items()
    ]
    return add_table("Metrics", ["Phase", *columns], rows)


def _at(nested: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        nested = (nested or {}).get(key)
    return nested
