"""The gamma pass rate as Plastimatch finds it."""

import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from protonverify.core.errors import InputError
from protonverify.core.volume import Volume
from protonverify.metrics.gamma import MAX_GAMMA, GammaCriterion


def _write(volume: Volume, path: Path) -> None:
    image = sitk.GetImageFromArray(volume.values.astype(np.float32))
    image.SetSpacing(volume.grid.spacing_mm)
    image.SetOrigin(volume.grid.origin_mm)
    image.SetDirection(volume.grid.axes.T.ravel().tolist())
    sitk.WriteImage(image, str(path))


def find_plastimatch() -> str:
    if not (program := shutil.which("plastimatch")):
        raise InputError("Plastimatch is not on the PATH. On Debian or Ubuntu, run: apt install plastimatch")
    return program


def plastimatch_gamma(reference: Volume, evaluated: Volume, criterion: GammaCriterion) -> tuple[float, float]:
    """The percentage that passes, and the seconds of the process, which reads two uncompressed files."""
    program = find_plastimatch()
    options = [
        "--interp-search",  # without it only voxel centres are tried, which fails many on a coarse grid
        "--ref-only-threshold",
        f"--dose-tolerance={criterion.dose_percent / 100}",
        f"--dta-tolerance={criterion.distance_mm}",
        f"--analysis-threshold={criterion.threshold_percent / 100}",
        f"--gamma-max={MAX_GAMMA}",
        *(["--local-gamma"] if criterion.local else []),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        paths = Path(scratch) / "reference.mha", Path(scratch) / "evaluated.mha"
        _write(reference, paths[0])
        _write(evaluated, paths[1])
        start = time.perf_counter()
        run = subprocess.run([program, "gamma", *options, *paths], capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if run.returncode or not (rate := re.search(r"Pass rate\s*=\s*([\d.]+)", run.stdout)):
        raise RuntimeError(
            f"Plastimatch ended with status {run.returncode}:\n{(run.stdout + run.stderr)[-2000:]}"
        )
    return float(rate[1]), seconds
