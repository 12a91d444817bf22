"""A male pelvis, with the prostate near the origin."""

from collections.abc import Sequence

import numpy as np

from protonverify.core.grid import Array, Grid
from protonverify.phantoms.canvas import FAT_HU, MUSCLE_HU, Canvas, Phantom, Solid

PROSTATE = "Prostate"
GRID = Grid.centred((96, 180, 280), (1.5, 1.5, 2.5), (0, 8, 0))


def male_pelvis(seed: int) -> Phantom:
    rng = np.random.default_rng([seed, 1])
    canvas = Canvas(GRID, rng)
    torso = canvas.ellipsoid((0, 8, 0), (rng.uniform(168, 198), rng.uniform(102, 122), 500), squareness=2.7)
    canvas.paint(torso, MUSCLE_HU - 20)
    canvas.paint(torso.grown(-2), FAT_HU + rng.uniform(-10, 15) + 12 * canvas.texture(8))
    width = rng.uniform(0.92, 1.08)
    _paint_muscles(canvas, canvas.coverage(torso.grown(-rng.uniform(8, 22))), width)
    _paint_organs(canvas)
    marrow_hu = rng.uniform(90, 220) + 55 * canvas.texture(14)
    canvas.paint_bones(_bones(canvas, width), rng.uniform(2, 3.2), marrow_hu)
    return canvas.finish(irregularity_mm=3.0)


def _mirrored(canvas: Canvas, width: float, *knots: tuple[float, ...]) -> list[Solid]:
    return [canvas.tube(*(np.array(knots) * (side * width, 1, 1, 1))) for side in (-1, 1)]


def _paint_muscles(canvas: Canvas, under_the_fat: Array, width: float) -> None:
    rng = canvas.rng
    fibres_hu = MUSCLE_HU - rng.uniform(20, 70) * np.maximum(canvas.texture((5, 5, 25)) - 0.9, 0)
    bulk_mm = rng.uniform(-1, 5) + canvas.texture(20)
    for knots in (
        [(112, 18, 105, 26), (128, 12, 45, 30), (138, -8, -20, 20)],  # gluteus medius
        [(52, 82, 85, 20), (72, 84, 10, 30), (84, 76, -70, 27)],  # gluteus maximus
        [(96, 62, 70, 22), (118, 62, 0, 28), (122, 56, -70, 24)],
        [(112, -32, -5, 18), (112, -30, -130, 44)],  # quadriceps
        [(74, 52, -60, 15), (78, 52, -130, 27)],  # hamstrings
        [(30, -42, -30, 16), (50, -18, -75, 29), (56, -2, -130, 38)],  # adductors
        [(30, -30, -18, 13), (62, 2, -26, 19), (102, 24, -22, 13)],  # obturator externus
        [(62, -20, 120, 21), (80, -44, 30, 18), (92, -8, -60, 11)],  # iliopsoas
        [(16, -58, 15, 9), (22, -78, 70, 13), (26, -84, 125, 14)],  # rectus abdominis
        [(32, -20, -2, 8), (44, 8, -4, 13), (52, 42, -4, 9)],  # obturator internus
        [(42, 6, 22, 8), (52, 34, 24, 8)],
        [(14, -24, -16, 4), (22, 8, -20, 5), (18, 38, -24, 5), (3, 56, -14, 4)],  # levator ani
        [(5, -32, -48, 8), (14, -8, -48, 8), (34, 18, -50, 5)],  # crura
        [(56, -54, -60, 7), (56, -56, 15, 7), (46, -20, 110, 6)],  # femoral vessels
    ):
        for muscle in _mirrored(canvas, width, *knots):
            canvas.paint(
                muscle.grown(bulk_mm).grown(1.5), FAT_HU, within=under_the_fat
            )  # the plane between muscles
            canvas.paint(muscle.grown(bulk_mm), fibres_hu, within=under_the_fat)


def _paint_organs(canvas: Canvas) -> None:
    rng = canvas.rng
    radii = np.array([23, 18, 20]) * rng.uniform(0.8, 1.3) * rng.uniform(0.9, 1.1, 3)
    for _ in range(7):  # bowel loops
        start = rng.uniform((-50, -50, 85, 8), (50, 30, 120, 12))
        canvas.paint(canvas.tube(start, start + rng.normal(0, (22, 18, 6, 0))), rng.uniform(5, 40))
    canvas.paint(canvas.tube((0, 0, -15, 9), (0, 2, -42, 11), (0, -45, -55, 9)), 38)  # urethra and bulb
    for vesicle in _mirrored(
        canvas, 1, (4, radii[1] - 4, radii[2] - 2, 6), (26, radii[1] + 8, radii[2] + 14, 7)
    ):
        canvas.paint(vesicle, 28)

    filling = np.array([38, 36, 28]) * rng.uniform(0.7, 1.3)
    bladder = canvas.ellipsoid((0, -14, radii[2] + filling[2] - 8), filling, squareness=2.3)
    canvas.paint(bladder, 32, "Bladder")
    canvas.paint(bladder.grown(-3.5), rng.uniform(0, 15), "Bladder")

    calibre = rng.uniform(11, 19)
    behind = radii[1] + calibre + 2
    rectum = canvas.tube(
        (0, 42, -62, 11),
        (0, behind - 6, -26, 11),
        (0, behind, 4, calibre),
        (3, behind + 16, 42, calibre),
        (10, 34, 88, 12),
    )
    canvas.paint(rectum, 35, "Rectum")
    gas = np.clip(3 * (canvas.texture(16) + rng.uniform(-0.6, 0.7)), 0, 1) * (canvas.z > -15)
    canvas.paint(rectum.grown(-4), -950, "Rectum", within=gas)
    pocket = canvas.ellipsoid((0, behind, rng.uniform(0, 12)), (calibre - 5, calibre - 6, 9))
    canvas.paint(pocket, -950, "Rectum")
    canvas.paint(canvas.ellipsoid((0, 0, 0), radii, squareness=2.2), 40 + 5 * canvas.texture(8), PROSTATE)


def _bones(canvas: Canvas, width: float) -> list[Solid]:
    rng = canvas.rng
    lift = rng.uniform(-8, 8)  # of the skeleton against the prostate
    front = -46 + rng.uniform(-5, 5)
    paired: list[Sequence[tuple[float, ...]]] = [
        [(9, front - 4, 10, 9), (8, front + 6, -18, 8)],  # pubic body
        [(10, front - 4, 10, 9), (36, front + 4, 16, 8), (62, -22, 26, 12)],  # superior ramus
        [(9, front + 6, -18, 7), (26, -12, -38, 6), (52, 28, -48, 11)],  # inferior ramus
        [(54, 30, -46, 12), (62, 34, -16, 14), (62, 24, 20, 12)],  # ischium
        [(60, -16, 22, 7), (58, 4, 16, 5), (62, 24, 20, 10)],  # the acetabulum's floor and roof
        [(72, -14, 44, 13), (84, 0, 52, 15), (70, 22, 44, 14)],
        *([(78, 4, 52, 11), (112 - 14 * n, -38 + 24 * n, 125, 8)] for n in range(6)),  # iliac wing
        [(89, 0, 16, 23), (90, 1, 15, 23)],  # femoral head, neck and shaft
        [(92, 2, 12, 16), (124, 14, -14, 17)],
        [(136, 20, 0, 14), (122, 14, -40, 19), (112, 2, -130, 15)],
        [(2, 70, 8, 4), (7, 82, 50, 8), (16, 68, 95, 14), (18, 44, 128, 20)],  # coccyx and sacrum
    ]
    return [bone for knots in paired for bone in _mirrored(canvas, width, *np.add(knots, (0, 0, lift, 0)))]
