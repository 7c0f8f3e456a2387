"""Training from Python."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.job.launch import Launch
from patchmill.train.job.stopping import Stopper
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.precision import products
from patchmill.train.run.checkpoint import load_model
from patchmill.train.settings import PRESETS, Placement, check_values, seconds_in
from patchmill.train.start import run_training
from patchmill.train.user_code import Function

Location = str | os.PathLike[str]


def train(
    corpus: Corpus | Location,
    out: Location,
    *,
    preset: str | Sequence[str] = (),
    network: str | Function | None = None,
    loss: str | Function | None = None,
    **settings: Any,
) -> Any:
    """`patchmill train`, with its flags as keywords. Returns the best model, as `load_model` does.

    `network` and `loss` may be the functions themselves. The same call again resumes. It handles no signals, and a
    stall ends the process only if `stall_timeout` is given.
    """
    presets = [preset] if isinstance(preset, str) else list(preset)
    if unknown := [name for name in presets if name not in PRESETS]:
        raise PatchmillError(f"there is no preset {unknown[0]!r}; choose from {', '.join(PRESETS)}")
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    check_values(given)
    given |= {name: code for name, code in {"network": network, "loss": loss}.items() if code is not None}
    placement = Placement.among({"stall_timeout": 0} | given)
    stopper = Stopper(seconds_in(placement.time_limit), time.time())
    location = corpus.location if isinstance(corpus, Corpus) else corpus
    with _leaving_torch_as_it_was(), Watchdog(placement.stall_seconds, placement.stall_timeout):
        ending = run_training(location, Path(out), presets, given, placement, stopper, Launch.of(os.environ))
    return load_model(out, "best" if ending.best else "last", network=network)


@contextmanager
def _leaving_torch_as_it_was() -> Iterator[None]:
    threads, cudnn = torch.get_num_threads(), torch.backends.cudnn
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    memory: Any = torch.utils.deterministic
    switches = cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), products(tf32=False):
            yield
    finally:
        torch.set_num_threads(threads)
        if deterministic or torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory = switches
