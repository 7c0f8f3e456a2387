"""How a run is going. Every rank follows it and comes to the same verdicts; only rank 0 has a scribe."""

import math
from dataclasses import asdict, replace

from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.evaluate.validation import Examination, Scores
from patchmill.train.job.stopping import RunError, Status
from patchmill.train.learner import Learner, Outcome
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import describe_corpus
from patchmill.train.run.writer import Scribe

MOST_SKIPPED = 10
COLLAPSED_STEPS, COLLAPSED_MARGIN = 20, 0.005


class Recorder:
    def __init__(
        self, scribe: Scribe | None, corpus: Corpus, learner: Learner, last: Checkpoint | None, best: Checkpoint | None
    ) -> None:
        self.scribe, self.learner, self.corpus = scribe, learner, describe_corpus(corpus)
        self.step, self.skipped_in_a_row = (last.step, last.skipped_in_a_row) if last else (0, 0)
        self.best = Scores(**best.scores) if best and best.scores else None
        self.note, self._collapsed_in_a_row = "", 0
        self._pending: Outcome | None = None
        self._scores: Scores | None = None

    @property
    def saving_seconds(self) -> float:
        return self.scribe.slowest_seconds if self.scribe else 0.0

    def follow(self, outcome: Outcome) -> None:
        """Record the step before this one. The host thus runs one step ahead, and the GPU never waits for it."""
        self.catch_up()
        self._pending = outcome

    def catch_up(self) -> None:
        outcome, self._pending = self._pending, None
        if outcome is None:
            return
        self.step, self._scores, found = outcome.step, None, outcome.read()
        if found is not None:
            self.skipped_in_a_row, self.note = 0, f"loss {found[0]:.4f}"
            self._write(loss=found[0], gradient_norm=found[1], learning_rate=outcome.learning_rate)
            self._watch_for_collapse(found[0])
            return
        self.skipped_in_a_row += 1
        self._write(loss=None, skipped=True)
        log.warning(f"step {self.step:,} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= MOST_SKIPPED:
            raise RunError(
                f"{MOST_SKIPPED} steps in a row had a non-finite loss or gradient, so the run ends at step "
                f"{self.step:,}. Try a lower --learning-rate, a higher --temperature or --precision fp32",
                Status.DIVERGED,
            )

    def validate(self, examination: Examination) -> None:
        self.catch_up()
        self._scores = scores = examination.scores()
        self._write(**asdict(scores))
        if improved := self.best is None or scores.no_worse_than(self.best):
            self.best = scores
            if self.scribe:
                self.scribe.save_best(self._snapshot())
        log.info(f"step {self.step:,}: {self.note and f'{self.note}, '}{scores}{' (the best yet)' * improved}")

    def checkpoint(self) -> None:
        self.catch_up()
        if self.scribe:
            self.scribe.save_last(replace(self._snapshot(), optimizer=self.learner.optimisers.state()))

    def _write(self, **values: float | None) -> None:
        if self.scribe:
            self.scribe.journal.write(self.step, **values)

    def _watch_for_collapse(self, loss: float) -> None:
        chance = math.log(self.learner.settings.batch_size - 1)
        self._collapsed_in_a_row = self._collapsed_in_a_row + 1 if abs(loss / chance - 1) < COLLAPSED_MARGIN else 0
        if self._collapsed_in_a_row == COLLAPSED_STEPS:
            log.warning(
                f"the descriptors have collapsed: for {COLLAPSED_STEPS} steps the loss has sat at ln(N−1) = "
                f"{chance:.2f}, so a patch is no nearer to its own identity than to any other. Look at the patches and "
                "their labels with `patchmill show`; if they are right, try a lower --learning-rate or --temperature"
            )

    def _snapshot(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            settings=self.learner.settings,
            corpus=self.corpus,
            model=self.learner.engine.net.state_dict(),
            skipped_in_a_row=self.skipped_in_a_row,
            scores=asdict(self._scores) if self._scores else None,
        )
