"""Beams for which no engine can give a true dose."""

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.plan import Beam
from protonverify.core.volume import Volume
from protonverify.dose.beams_eye import BeamsEye
from protonverify.dose.matter import MATTER_FROM

RAY_MM = 4.0
MAX_CUT_PERCENT = 2


def require_calculable(beam: Beam, stopping_power: Volume) -> None:
    if beam.unmodelled:
        raise InputError(f"Beam '{beam.name}' uses {' and '.join(beam.unmodelled)}, which is not modelled.")
    eye = BeamsEye.through(beam, stopping_power.grid, beam.position_mm, RAY_MM, RAY_MM, 1.0)
    column, row = np.rint((beam.position_mm - (eye.x_mm[0], eye.y_mm[0])) / RAY_MM).astype(int).T
    along_rays = eye.sample(stopping_power)
    if (along_rays.max(axis=0)[row, column] <= MATTER_FROM).all():
        raise InputError(f"Beam '{beam.name}' misses the patient. Check that the plan was made on this CT.")
    # A beam that meets tissue at the CT's very edge has crossed more of it, which the CT does not show.
    at_edge = np.take_along_axis(along_rays, (along_rays > 0).argmax(axis=0)[None], 0)[0, row, column]
    cut_percent = 100 * np.average(at_edge > 0.5, weights=beam.meterset)
    # A phantom with no air ends where its grid does.
    if cut_percent > MAX_CUT_PERCENT and stopping_power.values.min() < MATTER_FROM:
        raise InputError(
            f"{cut_percent:.0f}% of beam '{beam.name}' enters where the CT cuts through the patient, so "
            "its range is unknown. Use a CT that covers the beam's whole path."
        )
