"""The proton-acoustic paper's evaluation, and the same deliveries verified against their plans.

A course is six fractions of one patient, whose tissues are wrong in one way throughout: two as planned, one
with an error of 3 mm, and three with random errors.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.acoustics.probe import AC_COUPLED_HZ, Probe, Recording
from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid, vector
from protonverify.core.progress import track
from protonverify.core.sampling import resample
from protonverify.core.volume import Dose, Volume
from protonverify.io.arrays import cached_arrays, sha256_of
from protonverify.io.output import new_file
from protonverify.io.prepared import Prepared, read_prepared, write_prepared
from protonverify.metrics.agreement import compare_doses
from protonverify.metrics.delivery_errors import errors_in_dose
from protonverify.metrics.gamma import GammaCriterion, gamma_index, pass_percent
from protonverify.workflows.acoustic import ReconstructionSettings, reconstruct_dose
from protonverify.workflows.acoustic_simulation import RecordingSettings, recorded
from protonverify.workflows.delivery import BeamDoses, Delivery
from protonverify.workflows.preparation import prepare
from protonverify.workflows.study_cases import Anatomy, delivered, random_delivery, wrong_tissues
from protonverify.workflows.verification import Tolerances, verify
from protonverify.workflows.verified_dose import VerifiedDose

CACHE_VERSION = 1
USUAL_SNR_DB = 10.0
FIRST_PHANTOM_SEED = 101
SMALL_ERROR_MM = 3.0
KINDS = ("correct", "correct", "3 mm", "random", "random", "random")
PROBES = {"paper's probe": Probe(), "AC-coupled": Probe(high_pass_hz=AC_COUPLED_HZ)}
GAMMAS = ((3, 3), (2, 3), (3, 5), (2, 5))

Row = dict[str, Any]


@dataclass(frozen=True)
class StudySettings:
    phantoms: int = 3
    courses: int = 2  # of each phantom; a patient has twice as many
    realistic: int = 3  # further deliveries: k-space engine, femoral heads, and a wrong pose
    snrs_db: tuple[float, ...] = (5, 10, 15, 20, 30)
    seed: int = 0

    def __post_init__(self) -> None:
        require_between("The number of phantoms", self.phantoms, 0, 100)
        require_between("The number of courses", self.courses, 1, 100)
        require_between("The number of realistic cases", self.realistic, 0, 100)
        for snr_db in self.snrs_db:
            require_between("An SNR in dB", snr_db, -20, 200)


@dataclass(frozen=True, eq=False)
class Case:
    course: int
    fraction: int
    kind: str
    delivery: Delivery
    settings: RecordingSettings
    arrays: Callable[[], dict[str, Array]]

    def recording(
        self, probe: Probe, snr_db: float = USUAL_SNR_DB, outputs: tuple[float, ...] = (1, 1)
    ) -> Recording:
        pressure_pa = self.arrays()["pressure_pa"] * np.array(outputs, np.float32)[:, None, None]
        rf = recorded(pressure_pa, replace(self.settings, probe=probe, snr_db=snr_db))
        return Recording(rf, probe, self.settings.pose, 1.0, beams=(1, 2))

    def true(self, name: str) -> Dose:
        """At every other voxel, which gives the same scores eight times sooner."""
        box = self.settings.probe.box(self.settings.pose)
        values = self.arrays()[name][::2, ::2, ::2].astype(np.float32)
        return Dose(values, Grid.create(values.shape, 2 * box.spacing_mm[0], box.origin_mm, box.axes))


class Subject:
    """One anatomy's deliveries and their scores, each worked out once and kept in the cache."""

    def __init__(self, anatomy: Anatomy, courses: range, settings: StudySettings, cache: Path) -> None:
        self.anatomy, self._courses, self._settings = anatomy, courses, settings
        key = repr((CACHE_VERSION, settings.seed, anatomy.pose)).encode() + anatomy.ct.values.tobytes()
        self._folder = cache / hashlib.sha256(key).hexdigest()[:12]
        self._beams = BeamDoses(anatomy.calculator, anatomy.ct)

    @cached_property
    def cases(self) -> list[Case]:
        return [
            self._case(course, fraction, kind)
            for course in self._courses
            for fraction, kind in enumerate(KINDS + ("realistic",) * (course < self._settings.realistic))
        ]

    def _case(self, course: int, fraction: int, kind: str) -> Case:
        seed = self._settings.seed
        rng, tissues = (
            np.random.default_rng([seed, course, fraction, 1]),
            wrong_tissues(np.random.default_rng([seed, course])),
        )
        delivery = {"correct": Delivery(), "3 mm": self._small_error(course)}.get(kind) or random_delivery(
            2, rng
        )
        settings = RecordingSettings(self.anatomy.pose, tissues=tissues, seed=int(rng.integers(2**31)))
        if kind == "realistic":
            settings = replace(settings, engine="kspace", surroundings=True)

        def simulated() -> dict[str, Array]:
            arrays = delivered(self.anatomy, delivery, settings, kind == "realistic", rng)
            return {name: values.astype(np.float16) for name, values in arrays.items()}

        path = self._folder / f"{course}_{fraction}.npz"
        return Case(
            course, fraction, kind, delivery.for_beams(2), settings, lambda: cached_arrays(path, simulated)
        )

    def _small_error(self, course: int) -> Delivery:
        """In turn: up, one beam's range, back, the other's, and aslant; then all the other way."""
        sign, turn = (-1) ** (course // 5), course % 5
        if turn % 2:
            return Delivery(
                range_percent=tuple(
                    np.eye(2)[turn // 2] * (100 * sign * SMALL_ERROR_MM / self._beams.ranges_mm)
                )
            )
        return Delivery(
            vector(sign * SMALL_ERROR_MM * np.array([(0, 0, 1), (0, 1, 0), (0, 0.6, -0.8)][turn // 2]))
        )

    def _cached(self, name: str, case: Case, score: Callable[[], Row]) -> Row:
        path = self._folder / f"{case.course}_{case.fraction} {name}.json"
        if not path.exists():
            with new_file(path, overwrite=True) as staged:
                staged.write_text(json.dumps(score()))
        stated = {
            "anatomy": self.anatomy.name,
            "course": case.course,
            "fraction": case.fraction,
            "kind": case.kind,
        }
        return stated | json.loads(path.read_bytes())

    def _prepared(self, coupling: str) -> Prepared:
        if not (path := self._folder / f"{coupling}.npz").exists():
            with new_file(path, overwrite=True) as staged:
                write_prepared(
                    staged, prepare(self.anatomy.ct, self._beams, PROBES[coupling], self.anatomy.pose)
                )
        return read_prepared(path)

    def verified(self, strangers: Case | None) -> Iterator[Row]:
        """`strangers` is a case of another anatomy."""
        for coupling, summed in (*((name, False) for name in PROBES), ("paper's probe", True)):
            prepared, variant = self._prepared(coupling), "summed RF" if summed else coupling
            for case in track("Verifying", self.cases):
                score = lambda: self._verified(prepared, case, summed, strangers)  # noqa: B023, E731 (used at once)
                yield {"variant": variant} | self._cached(f"verified {variant}", case, score)

    def _verified(self, prepared: Prepared, case: Case, summed: bool, strangers: Case | None) -> Row:
        def recording_of(one: Case, outputs: tuple[float, ...] = (1, 1)) -> Recording:
            recording = replace(one.recording(prepared.probe, outputs=outputs), pose=prepared.pose)
            return recording.summed if summed else recording

        def verdict(recording: Recording) -> str:
            return verify(prepared, recording, Tolerances())["verdict"]

        recording = recording_of(case)
        start = time.perf_counter()
        alone = verify(prepared, recording, Tolerances())
        row = {"seconds": time.perf_counter() - start, "verdict_without_baseline": alone["verdict"]}
        if case.fraction == 0:
            wrong = {
                "zeroed": replace(recording, rf=0 * recording.rf),
                "dropped": recording_of(case, (case.course % 2, 1 - case.course % 2)),
            }
            wrong |= {} if summed else {"swapped": replace(recording, rf=recording.rf[::-1])}
            wrong |= {"stranger's": recording_of(strangers)} if strangers else {}
            row["controls"] = {name: verdict(one) for name, one in wrong.items()}
        if "beams" not in alone:
            return row | {"verdict": alone["verdict"]}
        baseline = next(one for one in self.cases if one.course == case.course and one is not case)
        found = verify(prepared, recording, Tolerances(), recording_of(baseline))
        dose = VerifiedDose.of(found, self._beams, prepared.probe.box(prepared.pose), physical=True).dose
        true, outputs = case.true("dose_gy"), np.array(case.delivery.output)
        scores = compare_doses(true, dose, GammaCriterion(2, 2)).metrics

        def each(key: str, findings: Row = found) -> Array:
            return np.array([beam[key] for beam in findings["beams"]], float)

        shift_errors_mm = np.subtract(found["shift_mm"], case.delivery.shift_mm)[1:]
        range_errors_mm = each("range_error_mm") - prepared.ranges_mm * case.delivery.range_percent / 100
        balances = each("balance")
        return row | {
            "verdict": found["verdict"],
            "rmse": scores["rmse_gy"] / float(true.values.max()),
            "gamma_2_2": scores["gamma_pass_percent"],
            "shift_error_mm": float(np.linalg.norm(shift_errors_mm)),
            "range_error_mm": float(np.abs(range_errors_mm).max()),
            "balance_error_percent": float(
                100 * abs(balances[0] / balances[1] * outputs[1] / outputs[0] - 1)
            ),
            "output_error_percent": float(100 * np.abs(each("output") - outputs).max()),
            "output_covered": float(
                100 * np.mean(np.abs(each("output", alone) - outputs) <= each("output_interval", alone))
            ),
            "shift_covered": float(100 * np.mean(np.abs(shift_errors_mm) <= found["shift_interval_mm"][1:])),
            "range_covered": float(100 * np.mean(np.abs(range_errors_mm) <= each("range_interval_mm"))),
            "unexplained_percent": found["unexplained_percent"],
        }

    def reconstructed(self, weights: Path) -> Iterator[Row]:
        """Without the plan, for the deliveries with random errors."""
        cases, name = (
            [one for one in self.cases if one.kind in ("random", "realistic")],
            sha256_of(weights)[:12],
        )
        variants = [(coupling, USUAL_SNR_DB) for coupling in (*PROBES, "paper's chain")]
        sweep = [("paper's probe", snr_db) for snr_db in self._settings.snrs_db if snr_db != USUAL_SNR_DB]
        for n, case in enumerate(track("Reconstructing", cases)):
            for variant, snr_db in variants + sweep * (case.kind == "random"):
                score = lambda: self._reconstructed(case, cases[n - 1], variant, snr_db, weights)  # noqa: B023, E731
                yield {"variant": variant, "snr_db": snr_db} | self._cached(
                    f"{name} {variant} {snr_db:g}", case, score
                )

    def _reconstructed(self, case: Case, other: Case, variant: str, snr_db: float, weights: Path) -> Row:
        """`other` is the delivery whose truth this case's RF is also scored against."""
        probe = PROBES.get(variant, Probe())
        settings = ReconstructionSettings("standard" if variant in PROBES else "paper")

        def reconstructed(outputs: tuple[float, ...] = (1, 1)) -> Any:
            return reconstruct_dose(
                self.anatomy.ct, case.recording(probe, snr_db, outputs), settings, weights, 0
            )

        found = reconstructed()
        pressure = Dose(found.pressure.values, found.pressure.grid)
        row = _table_2(case, found.dose, pressure, GAMMAS) | {"correlation": found.metrics["rf_correlation"]}
        if snr_db != USUAL_SNR_DB:
            return row
        shift_mm, ranges_mm, _ = self._errors_in(found.dose)
        row |= {
            "others": _table_2(other, found.dose, pressure, GAMMAS[:1]),
            "found_mm": [*shift_mm[1:], *ranges_mm],
            "true_mm": [
                *case.delivery.shift_mm[1:],
                *(self._beams.ranges_mm * case.delivery.range_percent / 100),
            ],
        }
        if case.fraction == KINDS.index("random"):
            off = case.course % 2
            row["dropped_beam_output"] = self._errors_in(reconstructed((off, 1 - off)).dose)[2][off] / 2
        return row

    @cached_property
    def _planned(self) -> list[Volume]:
        box = Probe().with_surroundings.box(self.anatomy.pose).with_spacing(2)
        return [Volume(values, box) for values in self._beams.of(Delivery(), box)]

    def _errors_in(self, dose: Dose) -> tuple[Array, Array, Array]:
        grid = dose.grid.with_spacing(3.75)
        directions = np.array([beam.axes[2] for beam in self._beams.plan.beams])
        return errors_in_dose(resample(dose, grid, None), self._planned, directions)


def _table_2(case: Case, dose: Dose, pressure: Dose, gammas: tuple[tuple[int, int], ...]) -> Row:
    """With each volume scaled to a maximum of 1."""
    compared = compare_doses(case.true("dose_gy"), dose, GammaCriterion(*gammas[0]), normalise=True)
    true_pa = case.true("initial_pa")
    found_pa = resample(pressure, true_pa.grid, None).values
    further = (
        gamma_index(compared.reference, compared.evaluated, GammaCriterion(*one)) for one in gammas[1:]
    )
    rates = [compared.metrics["gamma_pass_percent"], *map(pass_percent, further)]
    return {
        "pressure_rmse": float(
            np.sqrt(np.mean((true_pa.values / true_pa.values.max() - found_pa / found_pa.max()) ** 2))
        ),
        **{name: value for name, value in compared.metrics.items() if name.startswith(("rmse", "dice"))},
        **{f"gamma_{percent}_{mm}": rate for (percent, mm), rate in zip(gammas, rates, strict=True)},
    }


def subjects(
    patients: tuple[tuple[Path, Path, str], ...], settings: StudySettings, cache: Path
) -> list[Subject]:
    """Patients first; every course has a number, and so errors, of its own."""
    if not (patients or settings.phantoms):
        raise InputError("There is nothing to study. Give a --patient, or some phantoms.")
    anatomies = [Anatomy.read(f"patient {n}", *one) for n, one in enumerate(patients, 1)]
    anatomies += [Anatomy.phantom(FIRST_PHANTOM_SEED + n) for n in range(settings.phantoms)]
    ends = np.cumsum([0] + [2 * settings.courses] * len(patients) + [settings.courses] * settings.phantoms)
    return [Subject(one, range(ends[n], ends[n + 1]), settings, cache) for n, one in enumerate(anatomies)]


def run_study(studied: list[Subject], weights: Path) -> tuple[list[Row], list[Row]]:
    """The scores without the plan, and with it."""
    reconstructed: list[Row] = []
    verified: list[Row] = []
    for n, subject in enumerate(track("Anatomies", studied)):
        verified += subject.verified(studied[n - 1].cases[0] if len(studied) > 1 else None)
        reconstructed += subject.reconstructed(weights)
    return reconstructed, verified
