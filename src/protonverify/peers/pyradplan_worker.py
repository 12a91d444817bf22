"""Runs pyRadPlan's forward dose calculation on the arrays in one .npz file and writes another."""

import sys
import time
from typing import Any

import numpy as np
import SimpleITK as sitk


def image_of(values: Any, given: dict[str, Any]) -> Any:
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(given["spacing_mm"].tolist())
    image.SetOrigin(given["origin_mm"].tolist())
    return image


def steering(spots: Any, given: dict[str, Any]) -> Any:
    """Spots at one position share a ray, as in its own plans: it finds a ray's voxels only once."""
    from pyRadPlan.geometry import get_beam_rotation_matrix
    from pyRadPlan.machines import load_from_name
    from pyRadPlan.stf import validate_stf

    machine: Any = load_from_name("protons", "Generic")
    energies_mev = np.asarray(machine.energies)
    beams = []
    for n in np.unique(spots[:, 0]).astype(int):
        own, gantry_deg = spots[spots[:, 0] == n], float(given["gantry_deg"][n])
        rotation, rays = get_beam_rotation_matrix(gantry_deg, 0.0), []
        for x_mm, y_mm in np.unique(own[:, 1:3], axis=0):
            beamlets = [
                {"energy": energies_mev[np.abs(energies_mev - energy_mev).argmin()], "weight": weight}
                for energy_mev, weight in own[(own[:, 1] == x_mm) & (own[:, 2] == y_mm), 3:]
            ]
            position_mm = np.array([x_mm, 0, y_mm])
            rays.append({"ray_pos_bev": position_mm, "ray_pos": rotation @ position_mm, "beamlets": beamlets})
        isocentre_mm = given["isocentre_mm"][n].astype(float)
        beams.append(
            {"gantry_angle": gantry_deg, "iso_center": isocentre_mm, "sad": machine.sad, "rays": rays}
        )
    return validate_stf({"beams": beams})


def main(request: str, reply: str) -> None:
    from pyRadPlan import IonPlan, calc_dose_forward, settings
    from pyRadPlan.cst import StructureSet, create_voi
    from pyRadPlan.ct import create_ct

    settings.xp.prefer_gpu = False  # it would find the product's PyTorch, and the comparison is of CPU code
    given = dict(np.load(request))
    ct = create_ct(cube_hu=image_of(given["hu"], given))
    vois = [
        create_voi(name=name, voi_type=kind, ct_image=ct, mask=image_of(given[name].astype(np.uint8), given))
        for name, kind in (("target", "TARGET"), ("body", "EXTERNAL"))
    ]
    structures = StructureSet(vois=vois, ct_image=ct)
    for spots in (given["spots"][:1], given["spots"]):  # the first round compiles its kernels
        plan = IonPlan(radiation_mode="protons", machine="Generic")
        plan.prop_dose_calc = {
            "dose_grid": {"resolution": dict.fromkeys("xyz", float(given["voxel_mm"]))},
            "calc_let": False,  # on by default, and work that the product does not do
        }
        beams = steering(spots, given)
        start = time.perf_counter()
        result = calc_dose_forward(ct, structures, beams, plan)
        seconds = time.perf_counter() - start
    dose = sitk.GetArrayFromImage(result["physical_dose"])
    np.savez(reply, dose=dose, seconds=seconds, spots=beams.total_number_of_bixels)


if __name__ == "__main__":
    main(*sys.argv[1:])
