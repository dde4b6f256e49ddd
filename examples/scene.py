"""A scene is recovered from pictures. Run `python -m examples.scene`; it writes scene.png.

Coloured balls melt into one another in a signed distance field, and rays march until they meet it.
The shading needs the normal, which is the gradient of the field, taken inside the kernel. So the
gradient that moves the balls holds second derivatives.
"""

import numpy as np

import undertow as ut
from examples.common import minimise, save_figure

SIZE, VIEWS = 96, 4
MELT, HALO, HIT, FAR = 0.08, 0.04, 1e-3, 6.0
LIGHT, SKY = ut.normalize(ut.vec(0.4, 0.8, 0.45)), ut.vec(0.08, 0.09, 0.14)

Vectors = ut.Array[ut.vec3]


@ut.func
def influence(p, centre, radius):
    return ut.exp((radius - ut.norm(p - centre)) / MELT)


@ut.func
def distance(p, centres, radii):
    total = 0.0
    for k in range(radii.shape[0]):
        total += influence(p, centres[k], radii[k])
    return -MELT * ut.log(total)


@ut.func
def shade(p, centres, radii, colours):
    paint, total = ut.vec(0, 0, 0), 0.0
    for k in range(radii.shape[0]):
        share = influence(p, centres[k], radii[k])
        paint, total = paint + share * colours[k], total + share
    normal = ut.normalize(ut.grad(distance)(p, centres, radii))
    return paint / total * (0.6 + 0.4 * ut.dot(normal, LIGHT))


@ut.kernel
def march(eyes: Vectors, rays: Vectors, centres: Vectors, radii, colours: Vectors, image: Vectors):
    for view, i, j in ut.parallel(*rays.shape):
        eye, ray = eyes[view], rays[view, i, j]
        t, nearest, gap = 0.0, 0.0, FAR
        while gap > HIT and t < FAR:
            step = distance(eye + t * ray, centres, radii)
            if step < gap:
                nearest, gap = t, step
            t += step
        # A ray that only just misses takes some colour, so that outlines have a derivative too.
        colour = shade(eye + nearest * ray, centres, radii, colours)
        image[view, i, j] = ut.lerp(SKY, colour, ut.exp(-gap / HALO))


def cameras(size, dtype):
    """Returns eyes in a ring about the origin, and the direction of each pixel's ray."""
    angle = 2 * np.pi * np.arange(VIEWS) / VIEWS + 0.3
    back = np.stack([np.sin(angle), np.full(VIEWS, 0.3), np.cos(angle)], axis=1)
    right = np.cross([0, 1, 0], back)
    y, x = np.mgrid[0.36 : -0.36 : size * 1j, -0.36 : 0.36 : size * 1j][..., None]
    rays = np.array([x * r + y * np.cross(b, r) - b for b, r in zip(back, right, strict=True)])
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    return (3 * back).astype(dtype), rays.astype(dtype)


def render(centres, radii, colours, size=SIZE):
    image = ut.empty((VIEWS, size, size, 3), radii.dtype)
    march(*cameras(size, radii.dtype), centres, radii, colours, image)
    return image


def scenes(dtype):
    """Returns the hidden scene, and a first guess of eight small grey balls."""
    centres = [[0, -0.3, 0], [0, 0.45, 0], [0.6, 0, 0.2], [-0.55, 0.1, 0.3], [0, -0.1, -0.65]]
    colours = [[0.9, 0.9, 0.8], [1, 0.3, 0.2], [0.2, 0.5, 1], [0.3, 0.9, 0.4], [1, 0.8, 0.2]]
    truth = centres, [0.45, 0.3, 0.25, 0.2, 0.25], colours
    guess = np.array([*np.ndindex(2, 2, 2)]) * 0.7 - 0.35, [0.15] * 8, np.full((8, 3), 0.5)
    names = "centres", "radii", "colours"
    return [{n: np.array(x, dtype) for n, x in zip(names, s, strict=True)} for s in (truth, guess)]


def misfit(photographs):
    size = photographs.shape[1]
    return lambda **scene: ut.mean((render(**scene, size=size) - photographs) ** 2)


def main():
    truth, guess = scenes(np.float32)
    found, losses = minimise(misfit(render(**truth)), guess, steps=200, rate=0.03)
    shown = {"guess": guess, "result": found, "hidden scene": truth}
    pictures = {title: np.asarray(render(**scene, size=256)[0]) for title, scene in shown.items()}
    save_figure("scene.png", pictures, losses)


if __name__ == "__main__":
    main()
