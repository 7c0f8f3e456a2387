"""The page: first what compares the runs, then each run's own section."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

import numpy as np

from patchmill.tools.report.charts import COLOURS, Axis, Line, chart, key, paint
from patchmill.tools.report.findings import EDGES, Findings
from patchmill.tools.report.history import History
from patchmill.tools.report.markup import Content, Markup, table, tag
from patchmill.tools.report.style import STYLE
from patchmill.tools.score_names import SCORE_NAMES, figure, interval, worst_first
from patchmill.tools.wording import LISTED, Report, counted, first_few
from patchmill.train.evaluate.evaluation import BOARD_SCORES
from patchmill.train.evaluate.scores import RECALL

# The browser itself refuses any script, and anything from elsewhere.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
PAIR_COLOURS = {"matching": 2, "non-matching": 1, "with a confuser": COLOURS + 7}


@dataclass(frozen=True)
class Run:
    colour: int
    history: History
    findings: Findings | None

    @property
    def key(self) -> Markup:
        return key(self.history.name, self.colour)


def page(runs: Sequence[Run]) -> str:
    names = first_few([run.history.name for run in runs[:4]], len(runs))
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Patchmill report: {names}"),
        tag("style", Markup(STYLE)),
    ]
    quick = tag("p", "Validation takes a small sample of its own, in which top-1 is easier.", class_="faint")
    body = [
        tag("header", tag("p", f"Patchmill {version('patchmill')} report", class_="faint"), tag("h1", names)),
        _notes(runs),
        _scores(runs),
        tag("section", tag("h2", "Training"), tag("div", _curves(runs), class_="columns"), quick),
        _matching(runs),
        tag("section", tag("h2", "Where the time went"), tag("div", map(_time, runs), class_="columns")),
        tag("section", tag("h2", "Settings"), _settings(runs)),
        map(_details, runs),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en").source + "\n"


def _notes(runs: Sequence[Run]) -> Content:
    notes = [tag("li", tag("b", run.history.name), ": ", note) for run in runs for note in run.history.notes]
    return tag("ul", notes, class_="notes") if notes else None


def _scores(runs: Sequence[Run]) -> Iterator[Markup]:
    tried = [(run, run.findings) for run in runs if run.findings is not None]
    for sample in dict.fromkeys(found.sample for _, found in tried):
        rows = (_score_row(run, found) for run, found in tried if found.sample == sample)
        legend = tag("p", f"On {sample}. Beneath each score is its 95% interval.", class_="faint")
        yield tag("section", tag("div", rows, class_="scores"), legend)


def _score_row(run: Run, found: Findings) -> Markup:
    names = found.scores["intervals"]
    cells = (tag("div", tag("small", SCORE_NAMES[name]), _score(found.scores, name)) for name in names)
    return tag("div", tag("b", run.key, tag("small", f"step {found.step:,}")), cells)


def _score(scores: Report, name: str) -> Content:
    return [figure(scores, name), None if scores[name] is None else tag("small", interval(scores, name))]


def _curves(runs: Sequence[Run]) -> Iterator[Markup]:
    for name, title, axis in (
        ("loss", "Loss", Axis()),
        ("fpr95", "Validation FPR95", Axis(percent=True, log=True)),
        ("top1", "Validation top-1", Axis(percent=True)),
    ):
        lines = [Line(run.history.name, run.colour, *run.history.curve(name)) for run in runs]
        yield chart(title, lines, Axis("step", whole=True, includes=(0,)), axis)


def _matching(runs: Sequence[Run]) -> Content:
    lines = [
        Line(run.history.name, run.colour, run.findings.false_rates, run.findings.recalls)
        for run in runs
        if run.findings is not None
    ]
    across, down = Axis("false positive rate", percent=True, log=True), Axis(percent=True, includes=(0, 1))
    roc = chart("ROC curve: recall", lines, across, down, y_rule=(RECALL, "95%"))
    charts = tag("div", roc, map(_histograms, runs), class_="columns")
    return tag("section", tag("h2", "Matching"), charts) if lines else None


def _histograms(run: Run) -> Content:
    if (found := run.findings) is None:
        return None
    used = np.flatnonzero(sum(found.histograms.values()))
    bins = np.arange(used[0], used[-1] + 1)
    corners = np.column_stack([EDGES[bins], EDGES[bins + 1]]).ravel()
    lines = [
        Line(kind, PAIR_COLOURS[kind], corners, shares[bins].repeat(2), filled=True)
        for kind, shares in found.histograms.items()
    ]
    rule = found.scores["threshold"], f"threshold {figure(found.scores, 'threshold')}"
    across, down = Axis("cosine similarity", includes=(0, 1)), Axis(percent=True, includes=(0,))
    return chart(f"Pairs by similarity: {run.history.name}", lines, across, down, x_rule=rule)


def _time(run: Run) -> Markup:
    seconds = run.history.seconds
    if not (total := sum(seconds.values())):
        return tag("figure", tag("figcaption", run.key), tag("p", "It has recorded no times.", class_="empty"))
    rows = (
        [
            tag("span", phase),
            tag("span", tag("i", style=f"width:{spent / total:.1%}")),
            tag("span", _duration(spent)),
            tag("span", f"{spent / total:.1%}"),
        ]
        for phase, spent in sorted(seconds.items(), key=lambda phase: -phase[1])
    )
    bars = tag("div", rows, class_=f"bars {paint(run.colour)}")
    return tag("figure", tag("figcaption", run.key, f": {_duration(total)}"), bars)


def _duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / length:.1f} {unit}"


def _settings(runs: Sequence[Run]) -> Iterator[Markup]:
    settings = [asdict(run.history.settings) for run in runs]
    rows = {
        name: ["unset" if values[name] is None else str(values[name]) for values in settings] for name in settings[0]
    }
    differing = [[name, *values] for name, values in rows.items() if len(set(values)) > 1]
    if differing:
        yield table(["what differs", *(run.key for run in runs)], differing)
    shared = (tag("code", f"{name} = {values[0]}") for name, values in rows.items() if len(set(values)) == 1)
    yield tag("p", "All runs have " if len(runs) > 1 else None, shared, class_="faint")


def _details(run: Run) -> Content:
    if (found := run.findings) is None:
        return None
    return tag(
        "section",
        tag("h2", run.key),
        _boards(found.scores["boards"]),
        tag("h3", "Worst false matches"),
        tag("p", "Two that look alike may be one blob with two labels. Rows count from 0.", class_="faint"),
        _cards(found.false_matches, "pairs", "No wrong pair reaches the threshold."),
        tag("h3", "Worst misses"),
        tag("p", "A patch that is unlike its own views, and like another's, may be mislabelled.", class_="faint"),
        _cards(found.misses, "triples", "Every patch finds one of its own views first, and within the threshold."),
    )


def _boards(boards: dict[str, Report]) -> Content:
    if len(boards) < 2:
        return None
    rows = [
        [name, f"{board['identities']:,}", *(_score(board, score) for score in BOARD_SCORES[:3])]
        for name, board in worst_first(boards)[:LISTED]
    ]
    title = counted(len(boards), "board") + (f": the worst {LISTED}" if len(boards) > LISTED else ", worst first")
    return tag("details", tag("summary", title), table(["board", "identities", "FPR95 within", "top-1", "mAP"], rows))


def _cards(cards: list[Markup], kind: str, if_none: str) -> Markup:
    return tag("ol", cards, class_=f"cards {kind}") if cards else tag("p", if_none, class_="empty")
