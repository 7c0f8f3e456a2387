"""Training from Python."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.job.launch import Launch
from patchmill.train.job.stopping import Stopper
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.run.checkpoint import load_model
from patchmill.train.run.fine_tuning import inheriting
from patchmill.train.settings import check_names, layered, preset_named, seconds_in
from patchmill.train.start import run_training
from patchmill.train.user_code import Function, name_of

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
    check_names(settings)
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    given |= {name: name_of(code) for name, code in {"network": network, "loss": loss}.items() if code is not None}
    layers = [{"stall_timeout": 0}, *map(preset_named, [preset] if isinstance(preset, str) else preset), given]
    chosen, placement = inheriting(layers, Path(out)), layered(*layers)[1]
    stopper = Stopper(None if placement.time_limit is None else seconds_in(placement.time_limit), time.time())
    location = corpus.location if isinstance(corpus, Corpus) else corpus
    with _leaving_torch_as_it_was(), Watchdog(placement.stall_seconds, placement.stall_timeout):
        launch = Launch.of(os.environ)
        ending = run_training(
            location,
            Path(out),
            chosen,
            placement,
            stopper,
            launch,
            network=network,
            loss=loss,
            preset_named=bool(preset),
        )
    return load_model(out, "best" if ending.best else "last", network=network)


@contextmanager
def _leaving_torch_as_it_was() -> Iterator[None]:
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    cudnn = torch.backends.cudnn
    switches = cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = switches
