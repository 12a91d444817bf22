"""The command line's grammar. An option that is left out takes the default of the workflow's settings."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from protonverify import __version__

Settings = TypeVar("Settings")

CT = "a DICOM folder, or one .nrrd, .nii(.gz) or .mha file"
DOSE = "RTDOSE, .nrrd, .nii(.gz) or .mha"
SERIES = "a DICOM 4D-CT, a .seq.nrrd, a 4D NIfTI or a folder of phase_NN files"
STRUCTURES = "RTSTRUCT, .seg.nrrd, a mask image or a folder of them"


def settings_from(arguments: argparse.Namespace, kind: type[Settings], **more: Any) -> Settings:
    """The settings, with each field that has an option of its name taken from that."""
    given = {one.name: getattr(arguments, one.name, None) for one in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in (given | more).items() if value is not None})


def _numbers(count: int | None = None) -> Callable[[str], tuple[float, ...]]:
    def numbers(text: str) -> tuple[float, ...]:
        values = tuple(map(float, text.split(",")))
        if count not in (None, len(values)) or not all(abs(value) < 1e6 for value in values):
            raise argparse.ArgumentTypeError(f"expected {count or 'some'} numbers with commas between them")
        return values

    return numbers


def seed(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("expected zero or more")
    return int(text)


class _Command:
    """`out` names what --out takes; in brackets if it is optional."""

    def __init__(self, group: Any, name: str, command: str, summary: str, out: str = "") -> None:
        parser = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(command=command)
        self.option = parser.add_argument
        shared = parser.add_argument_group("output").add_argument
        self.one_of = lambda: parser.add_mutually_exclusive_group(required=True).add_argument
        if out:
            shared("--out", type=Path, required=out[0] != "[", metavar=out.strip("[]"), help="where to write")
        if out or name in ("demo", "convert"):
            shared("--overwrite", action="store_true", help="replace an earlier result")
        shared("--json", action="store_true", help="print the outcome as JSON")
        shared("--quiet", action="store_true", help="show no progress")

    def file(self, name: str, forms: str, required: bool = True) -> None:
        self.option(name, type=Path, help=forms, **({"required": required} if name[0] == "-" else {}))

    def seed(self) -> None:
        self.option("--seed", type=seed, help="of the random numbers (default 0)")

    def weights(self) -> None:
        self.file("--weights", "from `protonverify train` (default: the shipped ones)", False)

    def gamma(self) -> None:
        self.option(
            "--gamma", type=_numbers(2), default=(None, None), metavar="PERCENT,MM", help="(default 3,3)"
        )
        self.option("--threshold-percent", type=float, help="of the maximum, for gamma (default 10)")
        self.option("--local", action="store_true", help="gamma's percent is of the dose at each point")
        self.option(
            "--volume-at", dest="levels", type=_numbers(), default=(), metavar="GY,GY", help="report Vx"
        )

    def site(self) -> None:
        self.file(
            "--beam-model", "MCsquare BDL or CSV; 'generic' takes the built-in one for any machine", False
        )
        self.file(
            "--calibration", "CT numbers against stopping power or mass density (default: generic)", False
        )

    def calculation(self, engine: str) -> None:
        self.site()
        self.option(engine, choices=("monte-carlo", "pencil"), help="(default monte-carlo)")
        self.option("--uncertainty-percent", type=float, help="of Monte Carlo in the high dose (default 1)")
        self.seed()
        self.option("--per-fraction", action="store_true", help="one fraction instead of the whole course")
        self.option("--physical", action="store_true", help="absorbed instead of RBE-weighted dose")

    def alignment(self) -> None:
        self.file("--alignment", "an ITK transform that lays planning on the day; the plan stays put", False)

    def cone_beam(self) -> None:
        self.file("--planning", SERIES)
        self.file(
            "--motion", "a folder of phase_NN transforms (default: register the planning phases)", False
        )
        self.alignment()
        self.option("--engine", choices=("fast", "rtk"), default="fast", help="of MA-ROOSTER (default fast)")
        self.option("--phases", type=int, help="(default 6)")
        self.option("--voxel-mm", type=float, help="of the reconstruction (default 2)")
        self.option("--iterations", type=int, help="main iterations of MA-ROOSTER (default 2; RTK 10)")

    def training(self, cases: int, steps: int) -> None:
        self.option("--cache", type=Path, required=True, help="keeps cases and checkpoints, for resuming")
        self.option("--cases", type=int, default=cases, help="to simulate (default %(default)s)")
        self.option("--steps", type=int, default=steps, help="(default %(default)s)")
        self.option("--preset", choices=("fast", "paper"), help="the optimiser (default fast)")
        self.seed()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "protonverify",
        description="Proton dose verification from ultrasound and from 4D cone-beam CT.",
        epilog="For research only; not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def group(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary).add_subparsers(required=True, metavar="COMMAND")

    demo = _Command(commands, "demo", "demo:demo", "run both pipelines on phantoms")
    demo.option("pipeline", nargs="?", choices=("acoustic", "sct"), help="only this one")
    demo.option("--quick", action="store_true", help="a shorter, coarser cone-beam scan")
    demo.option("--out", type=Path, default=Path("demo-results"), metavar="DIR", help="(default %(default)s)")
    demo.seed()
    phantom = _Command(commands, "phantom", "demo:phantom", "a phantom's CT, structures and plan", "DIR")
    phantom.option("site", choices=("pelvis", "thorax"))
    phantom.seed()
    _add_files(commands)
    _add_dose(commands)
    _add_acoustic(group("acoustic", "simulate RF, or reconstruct dose from it"))
    _add_cone_beam(group("cbct", "simulate or reconstruct a cone-beam scan"), commands)
    _add_compare(group("compare", "compare two doses or two CTs"))
    _add_train(group("train", "train a network on simulated cases"))

    benchmark = _Command(commands, "benchmark", "benchmark:benchmark", "time the kernels beside their peers")
    benchmark.option(
        "kernel",
        nargs="?",
        choices=("waves", "rooster", "monte-carlo", "pencil", "gamma"),
        help="only this one",
    )
    benchmark.option("--full", action="store_true", help="all of k-Wave's steps, RTK at 2 mm, MCsquare to 1%")
    install = _Command(commands, "install", "benchmark:install", "download peers into folders of their own")
    install.option("peers", nargs="+", choices=("kwave", "rtk", "mcsquare", "pyradplan"))
    return parser


def _add_files(commands: Any) -> None:
    info = _Command(commands, "info", "files:info", "say what a file or folder holds")
    info.file("path", "a CT, series, dose, structure set, plan, RF file or scan")
    convert = _Command(commands, "convert", "files:convert", "rewrite a volume, in HU or Gy")
    convert.file("source", f"{CT}, or RTDOSE")
    convert.file("destination", "its name gives the format")
    export = _Command(commands, "export", "files:export", "synthetic CTs and doses as DICOM", "DIR")
    export.file("--plan", "the RT Ion Plan with whose patient, study and frame they are filed")
    export.file("--ct", f"one synthetic CT, or {SERIES}", False)
    export.option("--dose", type=Path, nargs="+", default=[], help=DOSE)


def _add_dose(commands: Any) -> None:
    plan = _Command(commands, "plan", "dose:plan", "make a scanned proton plan for a target", "plan.dcm")
    plan.file("--ct", CT)
    plan.file("--structures", STRUCTURES)
    plan.option("--target", required=True, help="the structure's name")
    plan.option("--gantry", dest="gantry_deg", type=_numbers(), required=True, metavar="DEG,DEG")
    plan.option("--dose-gy", type=float, help="the target's RBE-weighted mean in a fraction (default 2)")
    plan.option("--fractions", type=int, help="(default 1)")
    plan.option("--margin-mm", type=float, help="(default 5)")
    plan.site()

    dose = _Command(commands, "dose", "dose:dose", "calculate a plan's dose on a CT", "DOSE")
    dose.file("--ct", f"{CT}; not needed if the structures give outline and density", False)
    dose.file("--plan", "an RT Ion Plan")
    dose.file("--structures", "for their outline and density overrides", False)
    dose.option(
        "--beam", action="append", default=[], help="only this one, by name or number; may be repeated"
    )
    dose.option(
        "--gantry", dest="gantry_deg", type=_numbers(), metavar="DEG,DEG", help="in place of the plan's"
    )
    dose.option("--voxel-mm", type=float, help="(default 2)")
    dose.file("--grid", "a dose or CT whose voxels to use instead", False)
    dose.calculation("--engine")


def _add_acoustic(commands: Any) -> None:
    simulate = _Command(commands, "simulate", "acoustic:simulate", "the RF that a dose raises", "rf.h5")
    simulate.file("--ct", CT)
    simulate.file("--dose", DOSE)
    placement = simulate.one_of()
    placement(
        "--aim",
        dest="aim_mm",
        type=_numbers(3),
        metavar="L,P,S",
        help="the point that the probe looks at, in mm; write --aim=-1,2,3",
    )
    placement(
        "--pose", type=_numbers(9), help="the probe's centre in mm, normal and row direction, each L,P,S"
    )
    simulate.option("--tilt-deg", type=float, default=30, help="with --aim (default %(default)s)")
    simulate.option("--snr-db", type=float, help="(default 10)")
    simulate.option("--engine", choices=("fast", "kwave"), help="(default fast)")
    simulate.seed()

    reconstruct = _Command(commands, "reconstruct", "acoustic:reconstruct", "the dose that raised RF", "DIR")
    reconstruct.file("--ct", CT)
    reconstruct.file("--rf", "IPASC HDF5 with the probe's pose")
    reconstruct.option("--iterations", type=int, help="of time reversal, from 4 (the default) to 10")
    reconstruct.option("--physical", action="store_true", help="absorbed instead of RBE-weighted dose")
    reconstruct.weights()


def _add_cone_beam(cbct: Any, commands: Any) -> None:
    simulate = _Command(
        cbct, "simulate", "cbct:simulate", "a day's scan, with its planning CT and truth", "DIR"
    )
    simulate.file("--ct", f"one CT, which is given motion, or {SERIES}")
    simulate.file("--structures", STRUCTURES, False)
    simulate.option("--target", help="the tumour, which shrinks and sets the scan's height")
    simulate.option("--unchanged", action="store_true", help="keep the planning anatomy and set-up")
    simulate.option("--views", type=int, help="(default 472)")
    simulate.option("--pixel-mm", type=float, help="on the detector (default 1.2)")
    simulate.option("--phases", type=int, help="of the truth (default 6)")
    simulate.seed()

    reconstruct = _Command(cbct, "reconstruct", "cbct:reconstruct", "4D-CBCT by MA-ROOSTER", "DIR")
    reconstruct.file("--scan", "the folder of a scan")
    reconstruct.cone_beam()

    sct = _Command(commands, "sct", "sct:sct", "turn a CBCT into a synthetic CT", "DIR")
    sct.file("--cbct", f"one CBCT, or {SERIES}")
    sct.file("--planning", "a CT or series that supplies what lies outside the scanned field", False)
    sct.alignment()
    sct.weights()

    adapt = _Command(commands, "adapt", "sct:adapt", "recalculate a plan on the day's synthetic CTs", "DIR")
    adapt.file("--scan", "the folder of a scan", False)
    adapt.file("--cbct", "start from this CBCT or series instead", False)
    adapt.file("--sct", "start from this synthetic CT or series instead", False)
    adapt.cone_beam()
    adapt.file("--plan", "an RT Ion Plan")
    adapt.file("--structures", STRUCTURES, False)
    adapt.file("--reference", "the day's true series to compare with (default: planning)", False)
    adapt.option("--dose-voxel-mm", type=float, help="(default 2)")
    adapt.gamma()
    adapt.calculation("--dose-engine")
    adapt.weights()


def _add_compare(commands: Any) -> None:
    dose = _Command(commands, "dose", "compare:dose", "gamma, errors, isodose Dice and DVH points", "[DIR]")
    dose.file("reference", DOSE)
    dose.file("evaluated", DOSE)
    dose.gamma()
    dose.option("--normalise", action="store_true", help="scale each dose to a maximum of 1 first")
    dose.file("--structures", STRUCTURES, False)
    image = _Command(commands, "image", "compare:image", "errors in HU inside the reference's body")
    image.file("reference", CT)
    image.file("evaluated", CT)
    image.file("--within", "a mask that limits the comparison, such as a scan's field.nrrd", False)


def _add_train(commands: Any) -> None:
    acoustic = _Command(commands, "acoustic", "train:acoustic", "the proton-acoustic cascade", "WEIGHTS")
    acoustic.option(
        "--patient",
        nargs=3,
        action="append",
        default=[],
        metavar=("CT", "STRUCTURES", "TARGET"),
        help="a pelvis to deform, beside the phantoms; may be repeated",
    )
    acoustic.training(cases=50, steps=2500)
    sct = _Command(commands, "sct", "train:sct", "the three-view synthetic-CT model", "WEIGHTS")
    sct.option("--ct", type=Path, nargs="+", default=[], help="thorax CTs to scan, beside the phantoms")
    sct.training(cases=30, steps=10000)
