"""Running each part in a process of its own, against the clock. This process imports no torch, so it holds no GPU."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from time import monotonic
from typing import Any

from patchmill.ingest.base.progress import log
from patchmill.tools.bench.card.parts import MINUTES, SET_UP, Part
from patchmill.tools.bench.card.trial import Failure, Findings, Trial
from patchmill.train.job.isolation import IsolatedError, OutOfTimeError, isolated

PASS, FAIL, SKIPPED, INCOMPLETE = "pass", "fail", "skipped", "incomplete"
CLOSING_SECONDS = 5
MOST_SHARES = 3
"""A part that hangs is stopped after so many times its share, which leaves the others some slack too."""

Result = dict[str, Any]


def run_parts(trial: Trial, parts: Sequence[Part], minutes: float) -> Iterator[tuple[str, Result]]:
    """All within `minutes`. A part may use the time that is not a later one's share."""
    deadline, scale, parts = monotonic() + 60 * minutes - CLOSING_SECONDS, minutes / MINUTES, [SET_UP, *parts]
    for number, part in enumerate(parts, 1):
        unclaimed = deadline - monotonic() - scale * sum(later.share for later in parts[number:])
        seconds = unclaimed if number == len(parts) else min(unclaimed, MOST_SHARES * scale * part.share)
        log.info(f"part {number} of {len(parts)}: {part.name.replace('_', ' ')}, in at most {seconds:.0f} s")
        yield part.name, (result := _run(part, trial, max(seconds, 0)))
        if part is SET_UP:
            if result["status"] == FAIL:  # there is no device, or no corpus, to go on with
                return
            trial = replace(
                trial, device=result["device"], small=result["small"], no_fast_path=result.get("no_fast_path")
            )
        trial = replace(trial, earlier=trial.earlier | {part.name: result})


def _run(part: Part, trial: Trial, seconds: float) -> Result:
    began, finished = monotonic(), True
    figures: Result = {}
    failures: list[str] = []
    skips: list[str] = []
    try:
        for finding in isolated(_findings, part, trial, seconds=seconds):
            if isinstance(finding, dict):
                figures |= finding
            else:
                (failures if isinstance(finding, Failure) else skips).append(finding.reason)
    except OutOfTimeError as error:
        (skips if part.baseline else failures).append(f"it {error}; --minutes gives a slow GPU longer")
        finished = False
    except IsolatedError as error:
        failures.append(f"it {error}")
    status = FAIL if failures else INCOMPLETE if not finished else SKIPPED if skips and not figures else PASS
    why = {"why": "; ".join(failures + skips)} if failures or skips else {}
    return {"status": status, **why, "seconds": monotonic() - began, **figures}


def _findings(part: Part, trial: Trial) -> Findings:
    """In the part's process. Caches start empty, so that the same is checked and timed on every run."""
    os.environ["PATCHMILL_CACHE"] = str(trial.cache)
    for name in "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ.pop(name, None)
    yield from resolve_name(part.function)(trial, *filter(None, [part.baseline]))
