import json
import subprocess
import sys
from argparse import Namespace
from typing import Any

from protonverify.cli.arguments import settings_from
from protonverify.core.errors import InputError
from protonverify.io.results import new_result
from protonverify.workflows import adapt
from protonverify.workflows.demo import PHANTOMS, DemoSettings, planned_phantom, run_demo


def demo(arguments: Namespace) -> dict[str, Any]:
    if arguments.pipeline:
        return {arguments.pipeline: _one_demo(arguments.pipeline, arguments)}
    # Side by side, since compiling and much else in either keeps only one core busy.
    words = [
        "demo",
        "acoustic",
        f"--out={arguments.out}",
        f"--seed={arguments.seed or 0}",
        "--json",
        "--quiet",
    ]
    words += ["--overwrite"] * arguments.overwrite
    with subprocess.Popen([sys.executable, "-m", "protonverify", *words], stdout=subprocess.PIPE) as other:
        try:
            sct = _one_demo("sct", arguments)
            printed, _ = other.communicate()
        finally:
            other.terminate()
            other.wait()  # after an interrupt, Popen itself waits only a quarter of a second
    if other.returncode:
        raise InputError("The acoustic demo failed; its message is above.")
    return {"acoustic": _shown("acoustic", json.loads(printed)["acoustic"], arguments), "sct": sct}


def _one_demo(name: str, arguments: Namespace) -> dict[str, Any]:
    settings = settings_from(arguments, DemoSettings)
    return _shown(name, run_demo(name, arguments.out / name, settings, arguments.overwrite), arguments)


def _shown(name: str, record: dict[str, Any], arguments: Namespace) -> dict[str, Any]:
    headline = adapt.headline(record) if name == "sct" else record["metrics"]["normalised_dose"]
    return (record if arguments.json else headline) | {"figure": str(arguments.out / name / "figure.png")}


def phantom(arguments: Namespace) -> dict[str, Any]:
    settings = PHANTOMS[arguments.site][1]
    with new_result(arguments.out, arguments.overwrite, f"phantom {arguments.site}", settings, {}) as result:
        planned_phantom(arguments.site, arguments.seed or 0, result.folder)
        result.record.update(seed=arguments.seed or 0, target=settings.target)
    return result.record
