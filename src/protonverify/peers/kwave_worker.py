"""Runs k-wave-python's NumPy solver on the arrays in one .npz file and writes another."""

import importlib.util
import platform
import sys
import time
from pathlib import Path

import numpy as np


def register_without_download() -> None:
    """Importing the package would fetch executables that the NumPy solver does not need."""
    spec = importlib.util.find_spec("kwave")
    assert spec and spec.origin
    package = importlib.util.module_from_spec(spec)
    binaries = Path(spec.origin).parent / "bin"
    vars(package).update(
        __version__="0.6.2", PLATFORM=platform.system().lower(), BINARY_PATH=binaries, BINARY_DIR=binaries
    )
    sys.modules["kwave"] = package


def main(request: str, reply: str) -> None:
    register_without_download()
    from kwave.kgrid import kWaveGrid
    from kwave.kmedium import kWaveMedium
    from kwave.ksensor import kSensor
    from kwave.ksource import kSource
    from kwave.kspaceFirstOrder import kspaceFirstOrder

    given = np.load(request)
    grid = kWaveGrid(list(given["source_pa"].shape), [float(given["spacing_m"])] * 3)
    medium = kWaveMedium(
        sound_speed=given["sound_speed_m_s"],
        density=given["density_kg_m3"],
        alpha_coeff=given["attenuation_db_cm_mhz"],
        alpha_power=1.0,
        alpha_mode="no_dispersion",  # the dispersion term is singular at this power
    )
    source = kSource()
    source.p0 = given["source_pa"]
    seconds = []
    for steps in given["steps"]:
        grid.setTime(int(steps), float(given["dt_s"]))
        start = time.perf_counter()
        result = kspaceFirstOrder(
            grid,
            medium,
            source,
            kSensor(mask=given["sensors"]),
            pml_size=int(given["pml_voxels"]),
            smooth_p0=False,
            backend="python",
            dtype=np.float32,
            quiet=True,
        )
        seconds.append(time.perf_counter() - start)
    np.savez(reply, pressure_pa=result["p"], seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
