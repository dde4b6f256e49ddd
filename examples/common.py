"""What the examples share: an optimiser with a progress bar, and ways to save pictures."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tqdm import trange

import undertow as ut


def minimise(loss, start, steps, rate):
    """Runs Adam on `loss(**start)`. Returns the arrays by name, and the loss before each step.

    `rate` is a number, or one for each name. It falls to zero along a quarter of a cosine.
    """
    gradient = ut.jit(ut.value_and_grad(lambda arrays: loss(**arrays)))
    rates = rate if isinstance(rate, dict) else dict.fromkeys(start, rate)
    arrays = {name: np.array(x) for name, x in start.items()}
    mean, square, losses = dict.fromkeys(start, 0), dict.fromkeys(start, 0), []
    for k in (bar := trange(1, steps + 1)):
        value, slopes = gradient(arrays)
        losses.append(float(value))
        bar.set_postfix_str(f"loss {losses[-1]:.4g}", refresh=False)
        pace = np.cos(np.pi / 2 * (k - 1) / steps) * np.sqrt(1 - 0.99**k) / (1 - 0.9**k)
        for name, slope in slopes.items():
            mean[name] = 0.9 * mean[name] + 0.1 * slope
            square[name] = 0.99 * square[name] + 0.01 * slope**2
            arrays[name] -= pace * rates[name] * mean[name] / (np.sqrt(square[name]) + 1e-12)
    return arrays, losses


def save_figure(path, pictures, losses):
    """Draws titled pictures in a row, and then the loss.

    A picture has the shape (rows, columns) or (rows, columns, 3), and values from 0 to 1.
    """
    widths = [image.shape[1] / image.shape[0] for image in pictures.values()] + [1.2]
    figure = Figure(figsize=(2.2 * sum(widths), 2.5), layout="constrained")
    *panels, curve = figure.subplots(1, len(widths), width_ratios=widths)
    for panel, (title, image) in zip(panels, pictures.items(), strict=True):
        panel.imshow(np.clip(image, 0, 1), cmap="magma", vmin=0, vmax=1)
        panel.set(title=title, xticks=[], yticks=[])
    curve.plot(losses)
    scale = "log" if 0 < min(losses) < max(losses) / 10 else "linear"
    curve.set(title="loss", xlabel="step", yscale=scale)
    figure.savefig(path, dpi=90)
    print(f"loss {losses[0]:.4g} -> {losses[-1]:.4g}; wrote {path}")


def save_animation(path, frames, milliseconds=50):
    """Writes a GIF. Its frames are pictures as `save_figure` takes them."""
    first, *rest = (Image.fromarray(np.uint8(np.clip(frame, 0, 1) * 255)) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
    print(f"wrote {path}")
