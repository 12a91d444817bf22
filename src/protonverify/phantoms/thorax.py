"""A thorax at exhale, with a tumour in one lung."""

import numpy as np

from protonverify.core.grid import Array, Grid
from protonverify.phantoms.canvas import FAT_HU, MUSCLE_HU, Canvas, Phantom, Solid

TUMOUR = "Tumour"
GRID = Grid.centred((128, 184, 260), (1.5, 1.5, 2.5))
BLOOD_HU = 42.0


def thorax(seed: int) -> Phantom:
    rng = np.random.default_rng([seed, 2])
    canvas = Canvas(GRID, rng)
    cage = np.array([rng.uniform(118, 140), rng.uniform(80, 96)])  # half the inner width and depth
    fat_mm = rng.uniform(5, 18)
    torso = canvas.ellipsoid((0, 2, 0), (*(cage + np.array([26, 16]) + fat_mm), 420), squareness=2.6)
    canvas.paint(torso, MUSCLE_HU - 20)
    canvas.paint(torso.grown(-2), FAT_HU + 12 * canvas.texture(8))
    wall = canvas.coverage(torso.grown(-fat_mm + 2.5 * canvas.texture(30)))
    planes = np.clip(1.5 - 9 * np.abs(canvas.texture((45, 45, 120))), 0, 1)
    canvas.paint(torso, MUSCLE_HU + planes * (FAT_HU - MUSCLE_HU), within=wall)

    cavity = canvas.ellipsoid((0, 0, -70), (*cage, 205), squareness=2.5)
    in_cavity = canvas.coverage(cavity)
    canvas.paint(cavity, FAT_HU + 25, within=in_cavity)
    lungs = _paint_lungs(canvas, cage, in_cavity)
    _paint_abdomen(canvas, cage, in_cavity * (1 - lungs))
    _paint_mediastinum(canvas, cage)
    canvas.paint_bones(_bones(canvas, cage), 1.8, rng.uniform(130, 230) + 35 * canvas.texture(10))
    canvas.paint(canvas.tube((0, cage[1] - 10, -170, 5), (0, cage[1] - 10, 170, 5)), 35, "SpinalCord")
    centre = (
        rng.choice((-1, 1)) * cage[0] * rng.uniform(0.55, 0.62),
        rng.uniform(15, 32),
        rng.uniform(-15, 25),
    )
    tumour = canvas.ellipsoid(centre, rng.uniform(13, 21, 3))
    canvas.paint(tumour.grown(1.5 * canvas.texture(10)), 35, TUMOUR)
    return canvas.finish(irregularity_mm=2.5)


def _paint_lungs(canvas: Canvas, cage: Array, in_cavity: Array) -> Array:
    rng = canvas.rng
    parenchyma_hu = (
        rng.uniform(-850, -730) + 0.4 * canvas.y + 22 * canvas.texture(5)
    )  # denser towards the back
    for side, dome_mm in ((-1, -48), (1, -62)):
        dome = canvas.ellipsoid(
            (side * cage[0] * 0.42, -18, dome_mm - 110), (cage[0] * 0.72, cage[1] * 1.25, 110)
        )
        lung = canvas.ellipsoid(
            (side * (cage[0] / 2 + 14), 0, -20), (cage[0] / 2, cage[1] * 1.15, 152), squareness=2.8
        )
        canvas.paint(
            lung, parenchyma_hu, "Lungs", within=in_cavity * (1 - canvas.coverage(dome)) * (canvas.z > -125)
        )
    lungs = canvas.masks["Lungs"].copy()

    def branch(start: Array, heading: Array, length_mm: float, radius_mm: float) -> None:
        end = start + length_mm * heading / np.linalg.norm(heading)
        canvas.paint(
            canvas.tube((*start, radius_mm), (*end, 0.75 * radius_mm)), BLOOD_HU, "Lungs", within=lungs
        )
        if radius_mm > 1.3:
            fork = np.cross(heading, rng.normal(size=3))
            for way in (-0.55, 0.55):
                turned = heading / np.linalg.norm(heading) + way * fork / np.linalg.norm(fork)
                branch(end, turned, 0.78 * length_mm, 0.72 * radius_mm)

    for side in (-1, 1):
        for heading in (
            (0.5, 0, 1),
            (0.7, -0.8, 0.4),
            (1, 0.1, 0.1),
            (0.7, -0.6, -0.6),
            (0.5, 0.5, -0.9),
            (0.4, 1, 0.2),
        ):
            branch(np.array([side * 30, 4, 20]), np.multiply(heading, (side, 1, 1)), 36, 4.6)
    return lungs


def _paint_abdomen(canvas: Canvas, cage: Array, free: Array) -> None:
    canvas.paint(
        canvas.ellipsoid((-cage[0] * 0.35, -10, -125), (cage[0] * 0.78, cage[1] * 1.1, 88)), 58, within=free
    )
    canvas.paint(canvas.ellipsoid((cage[0] * 0.68, 35, -120), (34, 45, 50)), 48, within=free)  # spleen
    stomach = canvas.ellipsoid((cage[0] * 0.42, -24, -112), (36, 38, 42))
    canvas.paint(stomach, 25, within=free)
    canvas.paint(stomach.grown(-6), -980, within=free * (canvas.y < -34))


def _paint_mediastinum(canvas: Canvas, cage: Array) -> None:
    rng = canvas.rng
    spine_mm = cage[1] - 36
    heart = canvas.tube((-4, -22, -6, rng.uniform(36, 43)), (34, -cage[1] + 46, -34, rng.uniform(32, 38)))
    canvas.paint(heart.grown(4), FAT_HU + 20)
    canvas.paint(heart, BLOOD_HU, "Heart")
    arch = (
        (-8, -28, 34, 15),
        (-2, -20, 74, 14),
        (18, 14, 76, 13),
        (24, spine_mm - 14, 30, 12),
        (14, spine_mm - 24, -170, 11),
    )
    canvas.paint(canvas.tube(*arch), BLOOD_HU)
    canvas.paint(canvas.tube((-24, -18, 28, 9), (-18, -14, 110, 8)), BLOOD_HU)  # vena cava
    gullet = canvas.tube((3, spine_mm - 26, 165, 6), (-2, spine_mm - 24, 30, 7), (2, spine_mm - 38, -80, 8))
    canvas.paint(gullet, 30, "Oesophagus")
    airways = [canvas.tube((0, -8, 170, 8), (-4, 4, 48, 8))]
    airways += [canvas.tube((-4, 4, 48, 7), (side * 36, 12, 20, 4)) for side in (-1, 1)]
    for growth_mm, hu in ((2, 30), (0, -990)):
        for airway in airways:
            canvas.paint(airway.grown(growth_mm), hu)


def _bones(canvas: Canvas, cage: Array) -> list[Solid]:
    def on_wall(angle: float, z_mm: float) -> tuple[float, float, float]:
        """A point just outside the cavity; the angle runs from the spine round to the sternum."""
        narrowing = (1 - min(abs(z_mm + 70) / 205, 0.97) ** 2.5) ** 0.4
        direction = np.array([np.sin(angle), np.cos(angle)])
        x_mm, y_mm = direction / (np.abs(direction) ** 2.5).sum() ** 0.4 * (cage * narrowing + 6)
        return x_mm, y_mm, z_mm

    bones = [canvas.tube((*on_wall(np.pi, 85), 8), (*on_wall(np.pi, 30), 7), (*on_wall(np.pi, -40), 6))]
    for z_mm in np.arange(-150, 160, 25.0):
        bones.append(canvas.ellipsoid((0, cage[1] - 34, z_mm), (18, 16, 10.5), squareness=3))
        bones.append(canvas.tube((0, cage[1], z_mm, 5), (0, cage[1] + 13, z_mm - 12, 3.5)))
        for side in (-1, 1):
            bones.append(canvas.tube((side * 12, cage[1] - 22, z_mm, 4.5), (side * 10, cage[1] - 4, z_mm, 5)))
            if -110 < z_mm < 130:
                angles = np.linspace(0.22, 2.65 if z_mm > -30 else 1.9, 5)
                bones.append(
                    canvas.tube(*((*on_wall(side * angle, z_mm - 20 * angle), 5) for angle in angles))
                )
    for side in (-1, 1):  # shoulder blades
        bones.append(canvas.ellipsoid((side * cage[0] * 0.62, cage[1] - 4, 95), (30, 4.5, 50)))
    return bones
