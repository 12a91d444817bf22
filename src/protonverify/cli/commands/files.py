from argparse import Namespace
from typing import Any

from protonverify.io.output import new_file
from protonverify.io.results import new_result
from protonverify.io.rtplan import read_plan
from protonverify.io.volumes import read_dose, read_series, read_volume, write_volume
from protonverify.workflows.describe import describe, describe_volume
from protonverify.workflows.export import export_dicom


def info(arguments: Namespace) -> dict[str, Any]:
    return describe(arguments.path)


def convert(arguments: Namespace) -> dict[str, Any]:
    with new_file(arguments.destination, arguments.overwrite) as path:
        volume = read_volume(arguments.source)
        write_volume(path, volume)
    return describe_volume(volume)


def export(arguments: Namespace) -> dict[str, Any]:
    inputs = {
        "plan": arguments.plan,
        "ct": arguments.ct,
        **{f"dose_{n}": path for n, path in enumerate(arguments.dose, 1)},
    }
    with new_result(arguments.out, arguments.overwrite, "export", None, inputs) as result:
        doses = {name: read_dose(path) for name, path in inputs.items() if name.startswith("dose")}
        export_dicom(
            result.folder, read_plan(arguments.plan), arguments.ct and read_series(arguments.ct), doses
        )
    return result.record | {"dicom_files": len(result.record["files"])}
