"""Runs RTK's projectors or its MA-ROOSTER on the arrays in one .npz file and writes another.

Arrays are in RTK's axes, centred on the isocentre, with the rotation axis along y.
"""

import sys
import time
from typing import Any

import itk
import numpy as np


def image(values: Any, origin: Any, spacing: Any, pixel: Any = itk.F) -> Any:
    dimensions = len(origin)
    result = itk.image_from_array(values.astype(np.float32), ttype=itk.Image[pixel, dimensions])
    result.SetOrigin(list(map(float, origin)))
    result.SetSpacing(list(map(float, spacing)))
    return result


def run(stage: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    stage.Update()
    return itk.array_from_image(stage.GetOutput()), time.perf_counter() - start


def main(request: str, reply: str) -> None:
    given = dict(np.load(request))
    rtk, image3, image4 = itk.RTK, itk.Image[itk.F, 3], itk.Image[itk.F, 4]
    geometry = rtk.ThreeDCircularProjectionGeometry.New()
    for angle in given["gantry_deg"]:
        geometry.AddProjection(*map(float, given["distances_mm"]), float(angle))
    origin, spacing = given["origin_mm"], given["spacing_mm"]
    projections = image(given["projections"], [*given["first_pixel_mm"], 0], [*given["pixel_mm"], 1])

    if given["task"] == "rooster":
        stage = rtk.FourDROOSTERConeBeamReconstructionFilter[image4, image3].New()
        weights = itk.Array2D[itk.F](*given["frame_weights"].shape)
        for (frame, view), weight in np.ndenumerate(given["frame_weights"]):
            weights.SetElement(frame, view, float(weight))
        volumes = image(given["volumes"], [*origin, 0], [*spacing, 1])
        fields = [
            image(given[name], [*origin, 0], [*spacing, 1], itk.CovariantVector[itk.F, 3])
            for name in ("to_reference_mm", "from_reference_mm")
        ]
        stage.SetInputVolumeSeries(volumes)
        stage.SetInputProjectionStack(projections)
        stage.SetGeometry(geometry)
        stage.SetSignal(given["view_phases"].tolist())
        stage.SetWeights(weights)
        stage.SetPerformMotionMask("moving" in given)
        if "moving" in given:
            moving = image(given["moving"], origin, spacing)
            stage.SetMotionMask(moving)
        stage.SetPerformWarping(True)
        stage.SetDisplacementField(fields[0])
        stage.SetComputeInverseWarpingByConjugateGradient(False)
        stage.SetInverseDisplacementField(fields[1])
        stage.SetMainLoop_iterations(int(given["main_iterations"]))
        stage.SetCG_iterations(int(given["cg_iterations"]))
        stage.SetTV_iterations(int(given["tv_iterations"]))
        stage.SetGammaTVSpace(float(given["gamma_space"]))
        stage.SetGammaTVTime(float(given["gamma_time"]))
    else:
        volumes = image(given["volumes"], origin, spacing)
        forward = given["task"] == "forward"
        kind = rtk.JosephForwardProjectionImageFilter if forward else rtk.FDKBackProjectionImageFilter
        stage = kind[image3, image3].New()
        stage.SetInput(0, projections if forward else volumes)
        stage.SetInput(1, volumes if forward else projections)
        stage.SetGeometry(geometry)
    values, seconds = run(stage)
    np.savez(reply, values=values, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
