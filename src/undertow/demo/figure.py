"""Draws the demo's result."""

from pathlib import Path

from matplotlib.figure import Figure

from undertow.demo.inversion import Inversion


def draw(inversion: Inversion, path: Path) -> None:
    """Writes a PNG of the truth, the first guess, the result and the misfit."""
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    *panels, curve = figure.subplots(1, 4)
    maps = {"hidden map": inversion.truth, "start": inversion.start, "result": inversion.result}
    for panel, (title, values) in zip(panels, maps.items(), strict=True):
        panel.imshow(values, cmap="viridis", vmin=0, vmax=1)
        panel.set(title=title, xticks=[], yticks=[])
    curve.semilogy(inversion.misfits)
    curve.set(title=f"misfit, cut {inversion.reduction:,.0f}-fold", xlabel="L-BFGS iteration")
    curve.grid(alpha=0.3)
    figure.savefig(path, format="png", dpi=110)
