"""The names and the figures of scores, in `eval` and in a report."""

import math

from patchmill.ingest.base.wording import Report

SCORE_NAMES = {
    "fpr95": "FPR95",
    "top1": "top-1",
    "map": "mAP",
    "threshold": "threshold of 95% recall",
    "confusers_accepted": "confusers accepted",
    "confuser_fpr95": "confuser pairs accepted",
    "recall_at_threshold": "recall at --threshold",
    "false_accepts_at_threshold": "false accepts at --threshold",
    "confusers_accepted_at_threshold": "confusers accepted at --threshold",
}


def figure(scores: Report, name: str) -> str:
    return "-" if scores[name] is None else _written(name, scores[name])


def interval(scores: Report, name: str) -> str:
    return " to ".join(_written(name, end) for end in scores["intervals"].get(name, ())) or "-"


def difference(differences: Report, name: str) -> str:
    """In percentage points, with its interval."""
    value, ends = differences[name], differences["intervals"][name]
    places = max(2, -1 - math.floor(math.log10(max(map(abs, ends)) or 1)))
    return "{1:+.{0}f} ({2:+.{0}f} to {3:+.{0}f})".format(places, *(100 * number for number in (value, *ends)))


def verdict(differences: Report, name: str) -> str:
    """Whether a model is better than the one that it is compared with, beyond what chance would do."""
    low, high = differences["intervals"][name]
    higher_is_better = name in ("top1", "map")
    return "no clear difference" if low <= 0 <= high else "better" if (low > 0) == higher_is_better else "worse"


def worst_first(boards: dict[str, Report]) -> list[tuple[str, Report]]:
    return sorted(boards.items(), key=lambda board: math.inf if board[1]["map"] is None else board[1]["map"])


def _written(name: str, value: float) -> str:
    if name == "threshold":  # rounded down, so that it keeps its recall, and finely where similarities crowd near 1
        places = 4 if value < 0.99 else 7
        return f"{math.floor(value * 10**places) / 10**places:.{places}f}"
    # A rate over billions of pairs may be tiny without being 0.
    return f"{value:.{max(2, -1 - math.floor(math.log10(value))) if value else 2}%}"
