"""A picture is fitted by Gaussian splats. Run `python -m examples.splats`; it writes splats.png.

Each tile of the picture lists the splats that reach it. A pixel blends its tile's splats from front
to back, and stops once nothing behind could show.
"""

import numpy as np
from matplotlib import colormaps

import undertow as ut
from examples.common import minimise, save_figure

SIZE, SPLATS, TILE = 192, 2000, 8
REACH = 3.0  # A splat fades to nothing at this many standard deviations.
RATES = {"centre": 0.3, "log_radii": 0.04, "angle": 0.06, "colour": 0.02, "opacity": 0.1}

Pairs, Colours = ut.Array[ut.vec2], ut.Array[ut.vec3]


@ut.kernel
def prepare(log_radii: Pairs, angle, opacity, axes: ut.Array[ut.mat22], reach: Pairs, strength):
    """Computes each splat's shape. `axes` maps an offset in pixels to standard deviations."""
    for s in ut.parallel(len(angle)):
        cos, sin, radii = ut.cos(angle[s]), ut.sin(angle[s]), ut.exp(log_radii[s])
        axes[s] = ut.mat([ut.vec(cos, sin) / radii.x, ut.vec(-sin, cos) / radii.y])
        reach[s] = REACH * ut.hypot(ut.vec(cos, sin) * radii.x, ut.vec(sin, cos) * radii.y)
        strength[s] = ut.sigmoid(opacity[s])


@ut.kernel
def list_by_tile(centre: Pairs, reach: Pairs, lists, counts):
    for row, column in ut.parallel(*counts.shape):
        middle, count = (ut.vec(row, column) + 0.5) * TILE, 0
        for s in range(len(centre)):
            if all(abs(centre[s] - middle) < reach[s] + TILE / 2):
                lists[row, column, count] = s
                count += 1
        counts[row, column] = count


@ut.kernel
def blend(centre: Pairs, axes, strength, colour: Colours, lists, counts, picture: Colours):
    for row, column, pixel in ut.parallel(*counts.shape, TILE * TILE):
        i, j = row * TILE + pixel // TILE, column * TILE + pixel % TILE
        light, clear = ut.vec(0.0, 0.0, 0.0), 1.0
        for k in range(counts[row, column]):
            s = lists[row, column, k]
            offset = axes[s] @ (ut.vec(i, j) + 0.5 - centre[s])
            alpha = strength[s] * max(ut.exp(-(offset @ offset) / 2) - ut.exp(-(REACH**2) / 2), 0)
            light += clear * alpha * colour[s]
            clear *= 1 - alpha
            if clear < 1e-3:
                break
        picture[i, j] = light


def render(size, centre, log_radii, angle, colour, opacity):
    n, tiles = len(centre), (size // TILE, size // TILE)
    axes, picture = ut.empty((n, 2, 2), centre.dtype), ut.empty((size, size, 3), centre.dtype)
    reach, strength = ut.empty_like(centre), ut.empty_like(opacity)
    lists, counts = ut.empty((*tiles, n), ut.i32), ut.empty(tiles, ut.i32)
    prepare(log_radii, angle, opacity, axes, reach, strength)
    list_by_tile(centre, reach, lists, counts)
    blend(centre, axes, strength, colour, lists, counts, picture)
    return picture


def julia(size):
    """Returns the picture to fit: a Julia set, coloured by how long each point stays near 0."""
    y, x = np.mgrid[-0.6 : 0.6 : size * 1j, -0.6 : 0.6 : size * 1j]
    z, stay = x + 1j * y, 0
    for _ in range(40):
        z = np.where(abs(z) < 100, z * z - 0.7 + 0.38j, z)
        stay += np.exp(-abs(z))
    return colormaps["inferno"](stay / stay.max())[..., :3]


def scatter(count, size, dtype):
    """Returns round grey splats at random positions."""
    random = np.random.default_rng(0)
    start = {
        "centre": random.uniform(0, size, (count, 2)),
        "log_radii": random.normal(np.log(0.7 * size / count**0.5), 0.1, (count, 2)),
        "angle": random.uniform(0, np.pi, count),
        "colour": random.uniform(0.3, 0.7, (count, 3)),
        "opacity": np.zeros(count),
    }
    return {name: array.astype(dtype) for name, array in start.items()}


def loss(target, **splats):
    return ut.mean((render(len(target), **splats) - target) ** 2)


def main():
    target, start = julia(SIZE).astype(np.float32), scatter(SPLATS, SIZE, np.float32)
    found, losses = minimise(lambda **splats: loss(target, **splats), start, 600, RATES)
    before, after = (np.asarray(render(SIZE, **splats)) for splats in (start, found))
    save_figure("splats.png", {"start": before, "result": after, "target": target}, losses)


if __name__ == "__main__":
    main()
