"""Simulating a cone-beam scan, and reconstructing one in 4D."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from protonverify.cbct.fdk import fdk
from protonverify.cbct.field import scanned_field
from protonverify.cbct.geometry import Geometry, Scan, axial_first, to_hu
from protonverify.cbct.phase import phases_from_trace
from protonverify.cbct.rooster import RTK_SCHEDULE, Schedule, rooster
from protonverify.cbct.simulator import Exposure, simulate_scan
from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid, Vector, vector
from protonverify.core.patient import same_patient
from protonverify.core.progress import stage
from protonverify.core.sampling import blur, resample, resample_averaging
from protonverify.core.structures import body_mask, centroid_mm, lung_mask
from protonverify.core.volume import AIR_HU, EXHALE_PHASE, PhaseSeries, Volume
from protonverify.io.phases import FIELD_FILE, STILL_FILE
from protonverify.io.scan import write_scan
from protonverify.io.spatial_registration import placed_by_registration
from protonverify.io.volumes import (
    as_ct,
    read_ct,
    read_series_as_stored,
    read_volume,
    reoriented,
    write_series,
    write_volume,
)
from protonverify.motion.breathing import Breathing
from protonverify.peers.rtk import rtk_rooster
from protonverify.phantoms.changes import changed_thorax
from protonverify.workflows.prior import Prior

PHASES = 6
STILL_BELOW_MM = 0.3
ENGINES = {"fast": rooster, "rtk": rtk_rooster}
SCHEDULES = {"fast": Schedule(), "rtk": RTK_SCHEDULE}


@dataclass(frozen=True)
class SimulationSettings:
    seed: int = 0
    unchanged: bool = False  # the day's anatomy and usual depth of breath are those of planning
    phases: int = PHASES  # of the truth
    planning_phases: int = 10  # that a static CT is given
    views: int = 472
    pixel_mm: float = 1.2
    length_mm: float = 216.0  # of the irradiated part of the detector
    voxel_mm: float = 1.25  # of the volume that is projected
    isocentre_mm: Vector | None = None  # by default on the body's axis, level with the target or the lungs
    exposure: Exposure = field(default_factory=Exposure)

    def __post_init__(self) -> None:
        require_between("The number of phases", self.phases, 2, 20)
        require_between("The number of views", self.views, 60, 2000)
        require_between("The pixel size in mm", self.pixel_mm, 0.6, 8)


@dataclass(frozen=True, eq=False)
class SimulatedDay:
    scan: Scan
    planning: PhaseSeries
    truth: PhaseSeries

    def save(self, folder: Path) -> None:
        write_scan(folder / "scan", self.scan)
        write_series(folder / "planning", self.planning)
        write_series(folder / "truth", self.truth)


def simulate_day(ct: PhaseSeries, target: Volume | None, settings: SimulationSettings) -> SimulatedDay:
    """A static CT is taken as exhale and given motion; a 4D-CT breathes as its registration says."""
    rng = np.random.default_rng([settings.seed, 3])
    static = len(ct.volumes) == 1
    diaphragm_mm = rng.uniform(9, 17)
    if static:
        with stage("Making the planning 4D-CT"):
            breathing = Breathing.invented(ct.volumes[0], diaphragm_mm, rng)
            planning = breathing.series(settings.planning_phases, ct.grid)
    else:
        breathing, planning = Breathing.registered(ct), ct
    isocentre_mm = settings.isocentre_mm or _isocentre_mm(breathing.exhale, target)

    with stage("Making the day's anatomy"):
        if not settings.unchanged:
            exhale, deeper = changed_thorax(breathing.exhale, target, rng), rng.uniform(0.75, 1.25)
            if static:
                breathing = Breathing.invented(exhale, diaphragm_mm * deeper, rng)
            else:
                breathing = Breathing(
                    exhale, breathing.phases, tuple(one * deeper for one in breathing.fields)
                )
        truth = breathing.series(settings.phases, ct.grid)
    geometry = Geometry.half_fan(isocentre_mm, settings.views, settings.pixel_mm, settings.length_mm)
    scan = simulate_scan(
        breathing.anatomy, ct.grid.with_spacing(settings.voxel_mm), geometry, settings.exposure, rng
    )
    return SimulatedDay(replace(scan, patient=ct.volumes[0].patient), planning, truth)


def _isocentre_mm(ct: Volume, target: Volume | None) -> Vector:
    coarse = resample_averaging(ct, ct.grid.with_spacing(5), None)
    body_mm = coarse.grid.points_mm(body_mask(coarse.values))
    x_mm, y_mm, _ = (body_mm.min(axis=0) + body_mm.max(axis=0)) / 2
    lungs = lung_mask(coarse.values)
    level = target or coarse.with_values(lungs if lungs.any() else body_mask(coarse.values))
    return vector((x_mm, y_mm, centroid_mm(level)[2]))


@dataclass(frozen=True)
class ReconstructionSettings:
    phases: int = PHASES
    voxel_mm: float = 2.0
    schedule: Schedule = field(default_factory=Schedule)
    engine: str = "fast"

    def __post_init__(self) -> None:
        require_between("The number of phases", self.phases, 2, 20)
        require_between("The voxel size in mm", self.voxel_mm, 1, 8)
        require_between("The number of main iterations", self.schedule.main_iterations, 1, 100)


def average_of(series: PhaseSeries) -> Volume:
    """A lone volume is its own average, so that what is made from it is made once."""
    return series.average() if len(series.volumes) > 1 else series.volumes[0]


def in_whole_hu(ct: Volume) -> Volume:
    return ct.with_values(np.rint(ct.values.clip(-32768, 32767)).astype(np.int16))


@dataclass(frozen=True, eq=False)
class ScannedSeries:
    series: PhaseSeries
    field: Volume  # where the scan saw the patient
    still: Volume | None = None  # the 3D image from the same views

    @property
    def exhale(self) -> str:
        return self.series.names[self.series.nearest_index(EXHALE_PHASE)]

    def images(self) -> dict[str, Volume]:
        """Each phase, "average" and "3d"."""
        phases = dict(zip(self.series.names, self.series.volumes, strict=True))
        return phases | {"average": average_of(self.series)} | ({"3d": self.still} if self.still else {})

    def save(self, folder: Path) -> None:
        write_series(folder, self.series)
        write_volume(folder / FIELD_FILE, self.field)
        if self.still:
            write_volume(folder / STILL_FILE, in_whole_hu(self.still))

    @classmethod
    def read(cls, path: Path, registration: Path | None = None, is_cbct: bool = True) -> "ScannedSeries":
        """Any CBCT or synthetic CT. One from elsewhere has no field file, and is padded outside the field."""
        stored = read_series_as_stored(path)
        if registration:
            stored = placed_by_registration(stored, registration).mapped(reoriented)
        series = stored.mapped(lambda volume: as_ct(volume, path))
        if (path / FIELD_FILE).is_file():
            still = read_ct(path / STILL_FILE) if (path / STILL_FILE).is_file() else None
            return cls(series, read_volume(path / FIELD_FILE), still)
        return cls(series, Volume(scanned_field(stored.volumes[0], is_cbct), stored.grid))


def reconstruct_cbct(scan: Scan, prior: Prior, settings: ReconstructionSettings) -> ScannedSeries:
    """The planning 4D-CT lends only its motion; none of its CT numbers enter the result."""
    patient = same_patient({"scan": scan.patient, "planning 4D-CT": prior.planning.volumes[0].patient})
    if not prior.planning.grid.contains(scan.geometry.isocentre_mm):
        raise InputError(
            "The scan's isocentre lies outside the planning 4D-CT. Check that they belong together."
        )
    view_phases = phases_from_trace(scan.times_s, scan.breathing)
    breathing = prior.breathing()
    upright = scan.geometry.grid(settings.voxel_mm)
    grid = axial_first(upright)
    with stage("Inverting the motion"):
        to_reference, from_reference = breathing.fields_both_ways(settings.phases, grid)
        nodes = from_reference[0].grid
        farthest_mm = np.max([np.linalg.norm(one.shift_mm, axis=0) for one in from_reference], axis=0)
        moving = resample(Volume(blur(farthest_mm > STILL_BELOW_MM, 2), nodes), grid, None).values > 0.02
    frames = ENGINES[settings.engine](
        scan, view_phases, grid, to_reference, from_reference, settings.schedule, moving
    )

    in_field = scan.geometry.field(upright)
    slices = np.flatnonzero(in_field.any(axis=(1, 2)))
    kept = Grid.create(
        (len(slices), *upright.shape[1:]), upright.spacing_mm, upright.to_patient((0, 0, slices[0]))
    )

    def as_volume(frame: Array) -> Volume:
        hu = np.where(in_field, to_hu(frame.transpose(2, 0, 1)).clip(AIR_HU), AIR_HU)[slices]
        return Volume(np.ascontiguousarray(hu), kept, patient)

    with stage("3D FDK"):
        still = as_volume(fdk(scan.line_integrals, scan.geometry, grid)[0])
    series = PhaseSeries.evenly_spaced(list(map(as_volume, frames)))
    return ScannedSeries(series, Volume(in_field[slices], kept), still)
