"""From dose to RF, and from RF back to dose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.acoustics.probe import Pose, Probe, Recording, add_noise
from protonverify.acoustics.solver import WaveOperator
from protonverify.acoustics.time_reversal import MAX_ITERATIONS, USUAL_ITERATIONS, TimeReversal
from protonverify.acoustics.tissue import Medium
from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid
from protonverify.core.patient import same_patient
from protonverify.core.progress import stage
from protonverify.core.sampling import box_mask, resample
from protonverify.core.volume import PROTON_RBE, Dose, DoseKind, Volume
from protonverify.io.results import Result
from protonverify.io.rf import probe_from
from protonverify.io.volumes import write_volume
from protonverify.peers.kwave import kwave_rf

MAX_OUTSIDE_CT_PERCENT = 25
# In simulated training cases it was at least 0.84 with the right anatomy, and at most 0.56 with a wrong one.
MIN_CORRELATION = 0.7


@dataclass(frozen=True)
class RecordingSettings:
    pose: Pose
    engine: str = "fast"
    snr_db: float = 10.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_between("The SNR in dB", self.snr_db, -20, 200)


def _tissues(ct: Volume, box: Grid) -> Medium:
    outside_percent = 100 * (1 - box_mask(ct.grid, box).mean())
    if outside_percent > MAX_OUTSIDE_CT_PERCENT:
        raise InputError(
            f"{outside_percent:.0f}% of the probe's box lies outside the CT. Check that the probe's aim "
            "is in this CT's coordinates, in the order L,P,S."
        )
    return Medium.from_ct(ct, box)


def simulate_rf(ct: Volume, dose: Dose, settings: RecordingSettings) -> Recording:
    """What the paper's probe would record, in pascals. Only the dose inside its box is a source."""
    patient = same_patient({"CT": ct.patient, "dose": dose.patient})
    probe, pose = Probe(), settings.pose
    medium = _tissues(ct, probe.box(pose))
    dose_gy = resample(dose.physical(), medium.grid, 0).values
    if not dose_gy.max() > 0.5 * dose.physical().values.max():
        raise InputError("The high dose lies outside the probe's box. Aim the probe at the target.")
    with stage("Propagating sound"):
        source_pa = medium.wave_source_pa(dose_gy)
        peer = settings.engine == "kwave"
        rf = kwave_rf(source_pa, medium, probe) if peer else WaveOperator(medium, probe).forward(source_pa)
    noisy = add_noise(rf, settings.snr_db, np.random.default_rng(settings.seed))
    return Recording(noisy, probe, pose, None if dose.kind.scale == "relative" else 1.0, patient)


@dataclass(frozen=True)
class ReconstructionSettings:
    iterations: int = USUAL_ITERATIONS  # of time reversal, at most
    physical: bool = False  # otherwise RBE-weighted

    def __post_init__(self) -> None:
        # The cascade has not seen the images that fewer iterations give.
        require_between("The number of iterations", self.iterations, USUAL_ITERATIONS, MAX_ITERATIONS)


@dataclass(frozen=True, eq=False)
class AcousticDose:
    """Volumes in the probe's box. Without the probe's sensitivity they are scaled to a dose of 1."""

    dose: Dose
    pressure: Volume
    time_reversal_dose: Dose  # time reversal divided by rho Gamma, with no network
    metrics: dict[str, Any]
    weights: dict[str, Any]

    def save(self, result: Result, grid: Grid) -> None:
        for name in ("dose", "pressure", "time_reversal_dose"):
            write_volume(result.folder / f"{name}.nrrd", resample(getattr(self, name), grid, 0))
        write_volume(result.folder / "measured.nrrd", Volume(box_mask(self.dose.grid, grid), grid))
        result.record["engine"] |= {"waves": "fast"}
        result.record["weights"] = self.weights
        result.record["metrics"] |= self.metrics


def reconstruct_dose(
    ct: Volume, recording: Recording, settings: ReconstructionSettings, weights: Path | None = None
) -> AcousticDose:
    """Time reversal, then the cascade. The dose's scale is the one whose RF fits the recording best."""
    from protonverify.networks.cascade import Cascade  # torch is slow to load, and simulating needs none
    from protonverify.networks.weights import load_weights

    patient = same_patient({"CT": ct.patient, "RF": recording.patient})
    cascade, card = load_weights(weights, Cascade)
    if recording.probe != probe_from(card["probe"]):
        raise InputError(f"The RF is from {recording.probe}, but the weights are for {card['probe']}.")
    box = recording.probe.box(recording.pose)
    medium = _tissues(ct, box)
    pascal_per_gray, rf = medium.pascal_per_gray, recording.rf / np.abs(recording.rf).max()
    time_reversal = TimeReversal(medium, recording.probe)
    reversal = time_reversal.reverse(rf, settings.iterations)
    with stage("Cascade"):
        pressure, shape = cascade.predict(reversal.pressure_pa, pascal_per_gray)
    with stage("Checking the dose against the RF"):
        factor, correlation = time_reversal.fit(medium.wave_source_pa(shape), rf)
    if correlation < MIN_CORRELATION:
        raise InputError(
            f"The RF correlates only {correlation:.2f} with that of the dose found, which cannot be trusted. "
            "Check that the CT, the probe's pose and the RF belong together."
        )

    if recording.sensitivity_per_pa:
        gy = factor * float(np.abs(recording.rf).max()) / recording.sensitivity_per_pa
        weighting = 1 if settings.physical else PROTON_RBE
        kind = DoseKind("physical" if settings.physical else "rbe", scale="gy")
    else:
        gy, weighting, kind = 1 / float(shape.max()), 1, DoseKind(scale="relative")

    def as_dose(values: Array) -> Dose:
        return Dose(values * np.float32(gy * weighting), box, patient, kind, measured=box)

    metrics = {
        "dose_scale": kind.scale,
        "time_reversal_residuals": reversal.residuals,
        "rf_correlation": correlation,
    }
    return AcousticDose(
        as_dose(shape),
        Volume(pressure * np.float32(gy), box, patient),
        as_dose(reversal.pressure_pa.clip(0) / pascal_per_gray / np.float32(factor)),
        metrics,
        card,
    )
