"""The commands from a cone-beam scan to the day's dose."""

from typing import Any

from protonverify.cli.arguments.options import SERIES, STRUCTURES, Command


def _alignment(command: Command) -> None:
    command.file("--alignment", "an ITK transform that lays planning on the day; the plan stays put", False)


def _cone_beam(command: Command) -> None:
    command.file("--planning", SERIES)
    command.file("--motion", "a folder of phase_NN transforms (default: register the planning phases)", False)
    _alignment(command)
    command.option("--engine", choices=("fast", "rtk"), default="fast", help="of MA-ROOSTER (default fast)")
    command.option("--phases", type=int, help="(default 6)")
    command.option("--voxel-mm", type=float, help="of the reconstruction (default 2)")
    command.option("--iterations", type=int, help="main iterations of MA-ROOSTER (default 2; RTK 10)")


def add_cone_beam(cbct: Any, commands: Any) -> None:
    simulate = Command(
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

    reconstruct = Command(cbct, "reconstruct", "cbct:reconstruct", "4D-CBCT by MA-ROOSTER", "DIR")
    reconstruct.file("--scan", "the folder of a scan")
    _cone_beam(reconstruct)

    sct = Command(commands, "sct", "sct:sct", "turn a CBCT into a synthetic CT", "DIR")
    sct.file("--cbct", f"one CBCT, or {SERIES}")
    sct.file("--planning", "a CT or series that supplies what lies outside the scanned field", False)
    _alignment(sct)
    sct.weights()

    adapt = Command(commands, "adapt", "sct:adapt", "recalculate a plan on the day's synthetic CTs", "DIR")
    adapt.file("--scan", "the folder of a scan", False)
    adapt.file("--cbct", "start from this CBCT or series instead", False)
    adapt.file("--sct", "start from this synthetic CT or series instead", False)
    _cone_beam(adapt)
    adapt.file("--plan", "an RT Ion Plan")
    adapt.file("--structures", STRUCTURES, False)
    adapt.file("--reference", "the day's true series to compare with (default: planning)", False)
    adapt.option("--dose-voxel-mm", type=float, help="(default 2)")
    adapt.gamma()
    adapt.calculation("--dose-engine")
    adapt.weights()
