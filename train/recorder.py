"""What a run leaves behind as it goes: the journal, the best model and the checkpoints."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.train.checkpoint import Checkpoint
from patchmill.train.journal import Journal
from patchmill.train.learner import Learner, Outcome
from patchmill.train.run_folder import RunFolder, describe_corpus
from patchmill.train.scoring import Examination, Scores

MOST_SKIPPED = 10


class Recorder:
    def __init__(
        self, run: RunFolder, corpus: Corpus, learner: Learner, last: Checkpoint | None, best: Checkpoint | None
    ) -> None:
        self.run, self.learner, self.corpus = run, learner, describe_corpus(corpus)
        self.step, self.skipped_in_a_row = (last.step, last.skipped_in_a_row) if last else (0, 0)
        self.best = Scores(**best.scores) if best and best.scores else None
        self.note, self.validation_seconds = "", 0.0
        self.journal = Journal(run.path, self.step)
        self._pending: Outcome | None = None
        self._scores: Scores | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="patchmill-checkpoints")
        self._written: Future[None] | None = None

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
            self.journal.write(self.step, loss=found[0], gradient_norm=found[1], learning_rate=outcome.learning_rate)
            return
        self.skipped_in_a_row += 1
        self.journal.write(self.step, loss=None, skipped=True)
        log.warning(f"step {self.step:,} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= MOST_SKIPPED:
            raise PatchmillError(
                f"{MOST_SKIPPED} steps in a row had a non-finite loss or gradient, so the run ends at step "
                f"{self.step:,}. Try a lower --learning-rate, a higher --temperature or --precision fp32"
            )

    def validate(self, examination: Examination) -> None:
        self.catch_up()
        began = time.monotonic()
        self._scores = scores = examination.scores()
        self.journal.write(self.step, **asdict(scores))
        if improved := self.best is None or scores.no_worse_than(self.best):
            self.best = scores
            best = self._snapshot().to_bytes()
            self._in_background(lambda: self.run.save_best(best))
        self.validation_seconds += time.monotonic() - began
        log.info(f"step {self.step:,}: {self.note and f'{self.note}, '}{scores}{' (the best yet)' * improved}")

    def checkpoint(self) -> None:
        self.catch_up()
        self.journal.flush()
        last = replace(self._snapshot(), optimizer=self.learner.optimizer.state_dict()["state"]).to_bytes()

        def save() -> None:
            self.journal.sync()  # a checkpoint must never be ahead of the journal
            self.run.save_last(last)

        self._in_background(save)

    def wait(self) -> None:
        """Return once everything is on the disk, or raise what kept it off."""
        written, self._written = self._written, None
        if written is not None:
            written.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.journal.close()

    def _in_background(self, write: Callable[[], None]) -> None:
        """A sync on a cluster's file system can take many steps' time, so training goes on meanwhile."""
        self.wait()
        self._written = self._writer.submit(write)

    def _snapshot(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            settings=self.learner.settings,
            corpus=self.corpus,
            model=self.learner.engine.net.state_dict(),
            skipped_in_a_row=self.skipped_in_a_row,
            scores=asdict(self._scores) if self._scores else None,
        )
