"""Plotting a posterior as one image, under a banner with its convergence diagnosis."""

import math
import textwrap

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from imagine_jax.image.conversion import split_alpha
from imagine_jax.io.images import DecodedImage, encode_png
from imagine_jax.sampling.summary import (
    INTERVAL_PROBABILITY,
    SamplingResult,
    compute_interval,
    flatten_quantities,
    format_diagnostics,
)

_COLUMNS, _MAX_PANELS = 6, 36
_ROW_INCHES, _TOP_INCHES, _BANNER_INCHES = 1.7, 3.6, 0.9


def render_fit_images(result: SamplingResult) -> dict[str, np.ndarray]:
    """Return the image of `result` and its posterior mean on one 0..1 scale, and the residual."""
    image, mean = (split_alpha(x)[0] for x in (result.image, result.rendering))
    low, span = mean.min(), np.ptp(mean) or 1
    residual = np.nan_to_num(image - mean)
    images = {
        "image": np.nan_to_num((image - low) / span, nan=0.5),
        "posterior mean": (mean - low) / span,
        "residual": 0.5 + residual / (8 * residual.std() or 1),
    }
    return {name: values.clip(0, 1) for name, values in images.items()}


def _plot_histograms(axes: Axes, name: str, values: Float[np.ndarray, "chains draws"]) -> None:
    """Plot each chain. Only the two ends are labelled, so that long numbers cannot overlap."""
    finite = values[np.isfinite(values)].astype(np.float64)
    margin = 1e-9 * np.abs(finite).max(initial=0)
    edges = np.histogram_bin_edges(np.r_[finite - margin, finite + margin], 40)
    counts = np.transpose([np.histogram(chain, edges)[0] for chain in values])
    axes.plot(edges.repeat(2), np.pad(counts.repeat(2, axis=0), ((1, 1), (0, 0))), linewidth=1)
    # Ticks and automatic title placement would take most of the time to draw a panel.
    axes.set_axis_off()
    low, high = compute_interval(values)
    axes.set_title(f"{name}\n{INTERVAL_PROBABILITY:.0%}: {low:.6g} to {high:.6g}", size=10, y=1)
    axes.plot(ends := edges[[0, -1]], [0, 0], "k|-", linewidth=1)
    for end, alignment in zip(ends, ("left", "right"), strict=True):
        axes.annotate(f"{end:.6g}", (end, 0), (0, -14), textcoords="offset points", ha=alignment)


def plot_posterior(result: SamplingResult) -> bytes:
    """Return a PNG of `result`: the fit, and each chain's log density and histograms."""
    draws, diagnostics, _ = result.posterior
    panels = list(flatten_quantities(result.named_draws).items())[:_MAX_PANELS]
    row_count = math.ceil(len(panels) / _COLUMNS)
    inches = _BANNER_INCHES, _TOP_INCHES, row_count * _ROW_INCHES
    figure = Figure(figsize=(16, sum(inches)), dpi=90)
    banner, top, bottom = figure.subfigures(3, height_ratios=inches, squeeze=False)[:, 0]
    banner.set_facecolor("firebrick" if diagnostics.problems else "darkgreen")
    style = {"color": "white", "size": 15, "weight": "bold", "ha": "center", "va": "center"}
    banner.text(0.5, 0.5, textwrap.fill(format_diagnostics(diagnostics), 115), **style)

    margins = {"left": 0.03, "right": 0.98, "wspace": 0.25}
    *image_axes, trace = top.subplots(1, 4 + bool(result.surface), gridspec_kw=margins)
    for axes, (title, values) in zip(image_axes, render_fit_images(result).items(), strict=False):
        axes.imshow(values, "gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    if result.surface:
        vertices, deviation = result.surface["vertices"], result.surface["vertex_deviation"]
        order = vertices[:, 2].argsort()
        dots = image_axes[-1].scatter(
            *vertices[order, :2].T, 6, 1000 * deviation[order], linewidths=0
        )
        image_axes[-1].set(title="deviation of each vertex (mm)", aspect=1, xticks=[], yticks=[])
        top.colorbar(dots)
    trace.plot(draws.logdensity.T, linewidth=0.5)
    trace.set_title("log density of each chain")

    margins |= {"hspace": 0.8, "top": 1 - 0.3 / row_count, "bottom": 0.2 / row_count}
    grid = bottom.add_gridspec(row_count, _COLUMNS, **margins)
    for cell, (name, values) in zip(grid, panels, strict=False):
        _plot_histograms(bottom.add_subplot(cell), name, values)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return encode_png(DecodedImage(np.array(canvas.buffer_rgba())[..., :3]))
