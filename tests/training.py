"""Small corpora to train on, and ways to run and read a training."""

import json
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from track_files import clip, references, save_tracks

from patchmill.ingest import ingest
from patchmill.tools.cli import main
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import PRESETS, Settings, merged

ON_CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
"""Whether or not this CPU has bf16."""
TINY = ["--width", 4, "--identities", 6, "--views", 3, "--confusers", 4, *ON_CPU]
AUGMENTED = ["--wrap", "--augment", "log-polar", "--optimizer", "muon", "--temperature", 0.1]
"""The default network, trained as the small ones are."""
EXAMPLES = Path(__file__).parent.parent / "examples"
OWN_NETWORK, OWN_LOSS = f"{EXAMPLES}/own_network.py:residual", f"{EXAMPLES}/own_loss.py:multi_similarity"
ON_GPU = ["--identities", 4, "--views", 2, "--confusers", 3, "--device", "cuda"]
"""The full width, on so few patches that the simulated GPU keeps up."""


def write_source(path, *, views=(4,) * 30, confusers=20, side=16, boards=1, masked=False, seed=0):
    """A file in the users' layout. Returns its patches and confusers, (N, C, angle, radius), and the labels."""
    rng = np.random.default_rng(seed)
    identity = rng.permutation(np.repeat(np.arange(len(views)), views))
    patterns = rng.random((len(views), 1, side, side))
    patches = patterns[identity] + rng.normal(0, 0.25, (len(identity), 1, side, side))
    everything = np.concatenate([patches, rng.random((confusers, 1, side, side))]).astype(np.float32)
    if masked:
        masks = np.ones_like(everything)
        masks[::5, :, :, side // 2 :] = rng.integers(0, 256, masks[::5, :, :, side // 2 :].shape) / 255
        everything = np.concatenate([everything, masks], 1)
    stored = everything.transpose(0, 1, 3, 2) if masked else everything[:, 0].transpose(0, 2, 1)
    labels = [(f"b{seed}-{n % boards}", int(n)) for n in identity]
    with h5py.File(path, "w") as file:
        file["patches"], file["confusers"] = stored[: len(identity)], stored[len(identity) :]
        file["blob_id"] = identity.astype(np.int32)
        file.create_dataset("board_uid", data=[board for board, _ in labels], dtype=h5py.string_dtype())
    return everything[: len(identity)], everything[len(identity) :], labels


def make_corpus(folder, *, ingest_with=None, **source):
    folder.mkdir(exist_ok=True, parents=True)
    write_source(folder / "train.h5", **source)
    return ingest(folder / "train.h5", folder / "corpus", **ingest_with or {})


def patchmill(*arguments):
    """Run a command in this process, and return its exit status."""
    threads = torch.get_num_threads()
    try:
        return main([str(argument) for argument in arguments])
    finally:
        torch.set_num_threads(threads)


def start_training(*arguments, **options):
    command = [sys.executable, "-m", "patchmill.train", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def wait_for_step(run, step, process):
    journal = run / "metrics.jsonl"
    while not (journal.exists() and f'"step": {step},' in journal.read_text()):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def same_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_same_run(a, b):
    assert metrics(a) == metrics(b)
    for name in "last.pt", "best.pt":
        ours, theirs = Checkpoint.load(a / name), Checkpoint.load(b / name)
        assert (ours.step, ours.scores) == (theirs.step, theirs.scores)
        assert same_tensors(ours.model, theirs.model)
        assert all(same_tensors(ours.optimizer[n], theirs.optimizer[n]) for n in theirs.optimizer)


def settings_of(*presets, **flags):
    return Settings.among(merged(*(PRESETS[name] for name in presets), flags))


def make_tracked_corpus(folder, *, masked=False, scale=96.0, **ingest_with):
    """Boards a1 and b2 train and c3 validates; d4 has references alone. Views get noisier with their angle."""
    rng, sequences = np.random.default_rng(0), {}
    for number, board in enumerate(["a1", "b2", "c3", "d4"]):
        ids = 100 * number + np.arange(1, 21)
        sequences[board] = references(ids, 0)
        if board != "d4":
            seen = rng.permutation(ids.repeat(rng.integers(0, 6, len(ids))))
            sequences[f"clip_{board}"] = clip(seen, 0, rng.choice([0, 5, 10, 17, 44, 62], len(seen)), confusers=9)
    patterns = rng.random((400, 6, 8))
    with h5py.File(save_tracks(folder / "all.tracks", sequences, scale=scale), "r+") as file:
        for name, sequence in file["sequences"].items():
            angles = sequences[name].get("view_angles", np.zeros(2))[:0:-1, None, None]
            for kind, group in sequence.items():
                shape = group.pop("patches").shape
                own = patterns[group["track_id"][:]] if kind == "tracks" else rng.random(shape)
                group["patches"] = np.float32(
                    own + rng.normal(size=shape) * (0.25 + 0.8 * angles if kind == "tracks" else 0)
                )
                if masked:
                    group["masks"] = np.float32(rng.random(shape) > 0.3)
    return ingest(folder / "all.tracks", folder / "corpus", val_boards=["c3"], **ingest_with)
