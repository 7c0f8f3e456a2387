"""The scores of the models that were tried on the same patches, for `comparison.html` to set side by side."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from patchmill.tools.report.charts import Axis, Line, chart
from patchmill.tools.report.results import Results
from patchmill.tools.report.templates import render
from patchmill.tools.scores.names import SCORE_NAMES
from patchmill.train.evaluate.assessment import AT_THRESHOLD

BY_ANGLE = {
    "fpr95": Axis(percent=True, log=True),
    "top1": Axis(percent=True),
    "recall_at_threshold": Axis(percent=True),
}


def comparisons(results: Sequence[Results]) -> Iterator[Markup]:
    for key in dict.fromkeys(found.sample_key for found in results):
        first, *others = models = [found for found in results if found.sample_key == key]
        names = _score_names(first.scores.get("given_threshold"))
        yield render(
            "comparison.html",
            models=models,
            differences=[{}, *(found.assessment.minus(first.assessment) for found in others)],
            angle_charts=list(_angle_charts(models, names)),
            score_names=names,
            at_threshold=AT_THRESHOLD,
        )


def _score_names(threshold: float | None) -> dict[str, str]:
    """A page outlives its command line, so it has the number in place of the flag."""
    return {score: name.replace("--threshold", str(threshold)) for score, name in SCORE_NAMES.items()}


def _angle_charts(models: Sequence[Results], names: dict[str, str]) -> Iterator[Markup]:
    if not (bands := models[0].scores.get("angles")):
        return
    edges = np.array([band.split("-") for band in bands], float)
    degrees = Axis("viewing angle, in degrees", integer=True, includes=(0, edges.max()))
    for score, axis in BY_ANGLE.items():
        if score in models[0].scores:
            lines = [Line(model.name, model.colour, edges.mean(1), _by_band(model, score)) for model in models]
            yield chart(f"By angle: {names[score]}", lines, degrees, axis)


def _by_band(model: Results, score: str) -> NDArray[np.float64]:
    """NaN for a band that has no matching pair."""
    return np.array([band[score] for band in model.scores["angles"].values()], np.float64)
