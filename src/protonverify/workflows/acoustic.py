"""From RF to dose, without the plan."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.acoustics.long_waves import Listener, LongWaves
from protonverify.acoustics.probe import Probe, Recording
from protonverify.acoustics.time_reversal import MAX_ITERATIONS, MIN_ITERATIONS, TimeReversal
from protonverify.acoustics.tissue import TISSUES, Medium, Tissue, with_one_scaled
from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid
from protonverify.core.patient import same_patient
from protonverify.core.progress import stage
from protonverify.core.sampling import box_mask, resample
from protonverify.core.volume import PROTON_RBE, Dose, DoseKind, Volume
from protonverify.io.results import Result
from protonverify.io.volumes import write_volume
from protonverify.workflows.acoustic_simulation import require_inside_ct

# In simulation it was over 0.9 with the right anatomy, and at most 0.8 with another.
MIN_CORRELATION = 0.85
CHAINS = {"standard": MIN_ITERATIONS, "paper": MAX_ITERATIONS}  # and their iterations of time reversal


@dataclass(frozen=True)
class ReconstructionSettings:
    chain: str = "standard"  # the paper's has no smooth dose before the cascade, and no refining after it
    iterations: int | None = None  # of time reversal, at most; by default the chain's
    tissues: tuple[Tissue, ...] = TISSUES
    physical: bool = False  # otherwise RBE-weighted

    def __post_init__(self) -> None:
        if self.chain not in CHAINS:
            raise InputError(f"The chain '{self.chain}' is unknown; choose from: {', '.join(CHAINS)}.")
        if self.iterations is not None:
            require_between("The number of iterations", self.iterations, MIN_ITERATIONS, MAX_ITERATIONS)


@dataclass(frozen=True, eq=False)
class AcousticDose:
    """Volumes in the probe's box. Without the probe's sensitivity they are scaled to a dose of 1."""

    dose: Dose
    pressure: Volume
    time_reversal_dose: Dose  # time reversal divided by rho Gamma, with no network
    metrics: dict[str, Any]
    weights: dict[str, Any]

    def save(self, result: Result, grid: Grid) -> None:
        volumes = {name: getattr(self, name) for name in ("dose", "pressure", "time_reversal_dose")}
        save_measured(result.folder, volumes, grid)
        result.record["engine"] |= {"waves": "fast"}
        result.record["weights"] = self.weights
        result.record["metrics"] |= self.metrics


def save_measured(folder: Path, volumes: dict[str, Volume], grid: Grid) -> None:
    """Volumes in one box, on the grid, and the box as a mask."""
    for name, volume in volumes.items():
        write_volume(folder / f"{name}.nrrd", resample(volume, grid, 0))
    write_volume(folder / "measured.nrrd", Volume(box_mask(volume.grid, grid), grid))


def _as_heard(probe: Probe) -> Probe:
    """What matters to a network: not the sampling rate, nor how long the record runs on."""
    heard_s = Listener(probe).times_s[-1]
    return replace(probe, sampling_rate_hz=Probe.sampling_rate_hz, samples=round(heard_s * 1e6 / 2) * 10)


def reconstruct_dose(
    ct: Volume,
    recording: Recording,
    settings: ReconstructionSettings,
    weights: Path | None = None,
    min_correlation: float = MIN_CORRELATION,
) -> AcousticDose:
    """Time reversal, the cascade, and refining. The scale is the one whose RF fits the recording best."""
    from protonverify.networks.cascade import Cascade  # torch is slow to load
    from protonverify.networks.weights import load_weights

    patient = same_patient({"CT": ct.patient, "RF": recording.patient})
    probe, pose, (cascade, card) = recording.probe, recording.pose, load_weights(weights, Cascade)
    if _as_heard(probe) not in [_as_heard(Probe.from_fields(one)) for one in card["probes"]]:
        raise InputError(
            f"The RF is from the probe {asdict(probe)}, but the weights are for {card['probes']}. "
            "Train for this probe, or verify against the plan, which needs no weights."
        )
    box, listener = probe.box(pose), Listener(probe)
    require_inside_ct(ct, box)
    tissues, binned = settings.tissues, listener.binned(recording.summed.rf[0])
    waves = LongWaves.in_ct(ct, listener, pose, tissues)
    coarse, wide_waves = waves.medium, LongWaves.in_ct(ct, listener, pose, tissues, surroundings=True)
    loudest = float(np.abs(binned).max()) or 1
    reversal = TimeReversal(waves, binned / loudest)
    smooth = reversal.smooth_doses_gy() * (settings.chain != "paper")
    reversed_pa, residuals = reversal.pressure_pa(settings.iterations or CHAINS[settings.chain])
    with stage("Cascade"):
        pressure, shape = cascade.predict(np.array([reversed_pa, coarse.pascal_per_gray, *smooth]))
    in_tissue = pressure / coarse.pascal_per_gray  # whose edges are sharper than the network's voxels
    if settings.chain != "paper":
        doubled = (with_one_scaled(tissues, n, grueneisen=2) for n in range(len(tissues)))
        media = [Medium.from_ct(ct, box, one).averaged(coarse.grid) for one in doubled]
        parts_pa_gy = np.array([one.pascal_per_gray - coarse.pascal_per_gray for one in media])
        shape, factors = reversal.refined(shape, wide_waves, parts_pa_gy)
        in_tissue, tissues = shape, tuple(one.scaled(1, by) for one, by in zip(tissues, factors, strict=True))
    with stage("Checking the dose against the RF"):
        factor, correlation = reversal.fit(shape, wide_waves)
    if not correlation >= min_correlation:
        raise InputError(
            f"The RF correlates only {correlation:.2f} with that of the dose found, which cannot be trusted. "
            "Check that the CT, the probe's pose and the RF belong together."
        )

    map_error_mm = reversal.alignment.map_error_mm @ pose.axes

    def in_box(values: Array) -> Array:
        return resample(Volume(values, coarse.grid.shifted(map_error_mm)), box, None).values

    if recording.sensitivity_per_pa:
        gy = factor * loudest / recording.sensitivity_per_pa
        weighting = 1 if settings.physical else PROTON_RBE
        kind = DoseKind("physical" if settings.physical else "rbe", scale="gy")
    else:
        gy, weighting, kind = 1 / float(in_box(shape).max()), 1, DoseKind(scale="relative")

    def as_dose(values: Array) -> Dose:
        return Dose(in_box(values) * np.float32(gy * weighting), box, patient, kind, measured=box)

    edges = Medium.from_ct(ct.shifted(map_error_mm), box, tissues).pascal_per_gray
    metrics = {
        "dose_scale": kind.scale,
        "time_reversal_residuals": residuals,
        "rf_correlation": correlation,
        "anatomy_offset_mm": (reversal.alignment.offset_mm @ pose.axes).tolist(),
    }
    return AcousticDose(
        as_dose(shape),
        Volume(in_box(in_tissue) * edges * np.float32(gy), box, patient),
        as_dose(reversed_pa.clip(0) / coarse.pascal_per_gray / np.float32(factor or 1)),
        metrics,
        card,
    )
