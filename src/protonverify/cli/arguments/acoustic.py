"""The proton-acoustic commands."""

from typing import Any

from protonverify.cli.arguments.options import CT, DOSE, Command, numbers


def add_acoustic(commands: Any) -> None:
    simulate = Command(commands, "simulate", "acoustic:simulate", "the RF that a dose raises", "rf.h5")
    simulate.file("--ct", CT)
    simulate.file("--dose", DOSE)
    placement = simulate.one_of()
    placement(
        "--aim",
        dest="aim_mm",
        type=numbers(3),
        metavar="L,P,S",
        help="the point that the probe looks at, in mm; write --aim=-1,2,3",
    )
    placement(
        "--pose", type=numbers(9), help="the probe's centre in mm, normal and row direction, each L,P,S"
    )
    simulate.option("--tilt-deg", type=float, default=30, help="with --aim (default %(default)s)")
    simulate.option("--snr-db", type=float, help="(default 10)")
    simulate.option("--engine", choices=("fast", "kwave"), help="(default fast)")
    simulate.seed()

    reconstruct = Command(commands, "reconstruct", "acoustic:reconstruct", "the dose that raised RF", "DIR")
    reconstruct.file("--ct", CT)
    reconstruct.file("--rf", "IPASC HDF5 with the probe's pose")
    reconstruct.option("--iterations", type=int, help="of time reversal, from 4 (the default) to 10")
    reconstruct.option("--physical", action="store_true", help="absorbed instead of RBE-weighted dose")
    reconstruct.weights()
