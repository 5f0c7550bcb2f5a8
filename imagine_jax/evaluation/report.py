"""The report of a run, as one self-contained HTML page."""

import base64
import io
import math
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from imagine_jax.config_validation import flatten_config
from imagine_jax.evaluation.evaluator import MODEL, Curves, EvaluationResult
from imagine_jax.image.conversion import quantise_image
from imagine_jax.io.images import DecodedImage, encode_png


def render_report(config: Mapping[str, Any], result: EvaluationResult, status: str) -> bytes:
    """Return the page for `config`, `result` and the sentence `status`. All text is escaped."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["png"] = lambda image: _encode_data_url(
        "png", encode_png(DecodedImage(quantise_image(image, np.uint8)))
    )
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    curves = result.curves
    page = environment.from_string(template).render(
        config=flatten_config(config),
        status=status,
        scores=result.scores,
        table={**result.baseline_scores, MODEL: result.scores},
        curves=curves and _encode_data_url("svg+xml", _plot_curves(curves, result.curve_axis)),
        galleries=result.galleries,
    )
    return page.encode(errors="replace")


def _encode_data_url(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def _plot_curves(curves: Curves, axis_label: str) -> bytes:
    plots: dict[str, dict[str, Any]] = {}
    for name, points in curves.items():
        title, _, line = name.partition(": ")
        plots.setdefault(title, {})[line] = np.transpose(points)
    row_count = math.ceil(len(plots) / 4)
    figure = Figure(figsize=(12, 2.6 * row_count))
    # A layout engine would draw everything twice.
    figure.subplots_adjust(
        0.06, 0.2 / row_count, 0.98, 1 - 0.12 / row_count, wspace=0.3, hspace=0.47
    )
    for index, (title, lines) in enumerate(sorted(plots.items()), start=1):
        axes = figure.add_subplot(row_count, 4, index, xlabel=axis_label)
        for line, (steps, values) in lines.items():
            axes.plot(steps, values, marker="." if len(steps) < 30 else None, label=line)
        if len(lines) > 1:
            axes.legend(fontsize=8)
        axes.set_title(title, fontsize=10)
        axes.locator_params(nbins=4)
        axes.ticklabel_format(axis="y", scilimits=(-1, 4))  # Longer labels would be clipped.
        axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return buffer.getvalue()
