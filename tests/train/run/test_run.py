import os
import re
import time
import tomllib

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import TINY, make_corpus, metrics, patchmill

from patchmill.ingest.base.durable import sole_writer
from patchmill.train import load_model
from patchmill.train.job.watchdog import Watchdog, waiting_for
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import read_config
from patchmill.train.step import Trainer

CHECKPOINTS = "best.pt", "last.pt", "previous.pt"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("run"), views=(4,) * 60, boards=10).path


def test_a_run_learns_and_leaves_its_record(corpus, tmp_path, capsys):
    assert (
        patchmill("train", corpus, "--out", tmp_path, *TINY, "--epochs", 12, "--learning-rate", 0.01, "--verbose") == 0
    )
    said = capsys.readouterr()
    assert "holds out 6 of the 60 identities in train (1 whole board)" in said.err
    assert "running eager PyTorch in fp32" in said.err and "the fast path needs a GPU" in said.err
    phases = re.findall(r"\] (.*) \.\.\.", said.err)
    assert len(phases) >= 6 and all(re.search(rf"{phase} took \d+\.\d s", said.err) for phase in phases)
    assert said.out.startswith(f"{tmp_path}: 108 steps; best validation FPR95")

    steps = [line for line in metrics(tmp_path) if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 109))
    assert [line["learning_rate"] for line in steps] == pytest.approx([0.01 * (108 - n) / 108 for n in range(108)])
    assert sum(line["loss"] for line in steps[-10:]) < 0.5 * sum(line["loss"] for line in steps[:10])

    validations = [line for line in metrics(tmp_path) if "fpr95" in line]
    assert [line["step"] for line in validations] == [50, 100, 108]
    best = min(validations, key=lambda line: (line["fpr95"], -line["top1"], -line["step"]))
    assert [Checkpoint.load(tmp_path / f"{name}.pt").step for name in ("best", "previous", "last")] == [
        best["step"],
        100,
        108,
    ]
    assert not load_model(tmp_path).training

    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in steps])
    assert tomllib.loads((tmp_path / "settings.toml").read_text())["steps"] == 108


def test_flags_override_the_config_which_overrides_the_preset(corpus, tmp_path):
    (tmp_path / "a.toml").write_text("width = 2\nsteps = 9\nlearning-rate = 1\ndevice = 'cpu'")
    given = "--preset", "small", "--config", tmp_path / "a.toml", "--epochs", 1
    assert patchmill("train", corpus, "--out", tmp_path / "run", *given) == 0
    settings = Checkpoint.load(tmp_path / "run/last.pt").settings
    assert (settings.views, settings.width, settings.learning_rate, settings.steps) == (2, 2, 1, 1)
    assert patchmill("train", corpus, "--out", tmp_path / "run", "--config", tmp_path / "run/settings.toml") == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_may_be_saved_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes("# réglages\r\nwidth = 8\r\n".encode(encoding))
    assert read_config(tmp_path / "a.toml") == {"width": 8}


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        (["--views", 1], "", "--views must be at least 2"),
        (["--dropout", 1], "", "--dropout must be below 1"),
        (["--temperature", "nan"], "", "--temperature must be a number"),
        (["--augment", "log-polar-twins"], "", "choose from none, log-polar, log-polar-sharp"),
        (["--device", "tpu"], "", "choose from auto, cpu"),
        (["--kernels", "fast"], "", "needs a GPU"),
        (["--views", 10**7, "--preset", "recipe"], "", "GiB free. On a CPU, use the batch of 224"),
        (["--identities", 1, "--confusers", 0], "", "no negatives"),
        ([], "widht = 3", "did you mean width"),
        ([], "seed = '3'", "a.toml: --seed must be a whole number"),
        ([], "seed = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(corpus, tmp_path, capsys, flags, config, message):
    (tmp_path / "a.toml").write_text(config)
    assert patchmill("train", corpus, "--out", tmp_path / "run", *TINY, "--config", tmp_path / "a.toml", *flags) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*"))


def test_cuda_without_a_gpu_is_an_error_and_auto_says_what_it_chose(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--device", "cuda") == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--device", "auto", "--steps", 1) == 0
    assert "device auto: chose cpu" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [3, 50])
def test_ten_bad_steps_in_a_row_or_nothing_but_bad_ones_end_the_run(corpus, tmp_path, capsys, steps):
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--temperature", 1e-45, "--steps", steps) == 3
    assert f"{min(steps, 10)} steps in a row" in capsys.readouterr().err
    assert metrics(tmp_path) == [{"step": step + 1, "loss": None, "skipped": True} for step in range(min(steps, 10))]


def test_three_identities_train_without_validation(tmp_path, capsys):
    corpus = make_corpus(tmp_path, views=(2, 2, 3), confusers=0, masked=True)
    assert patchmill("train", corpus.path, "--out", tmp_path / "run", *TINY, "--steps", 2) == 0
    said = capsys.readouterr().err
    assert "without validation" in said and "3 identities × 3 views + 0 confusers" in said
    assert load_model(tmp_path / "run").channels == 2


def test_two_runs_cannot_share_a_folder(corpus, tmp_path, capsys):
    with sole_writer(tmp_path, "test"):
        assert patchmill("train", corpus, "--out", tmp_path, *TINY) == 2
    assert "another training run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["run.json", "settings.toml", "metrics.jsonl", "timing.json", "corpus-manifest.json", *CHECKPOINTS]
)
def test_a_users_file_under_a_runs_name_is_safe(corpus, tmp_path, capsys, name):
    file = tmp_path / name
    file.write_text('{"version": 1, "step": 9}')
    if file.suffix == ".pt":
        torch.save({"weights": torch.ones(3)}, file)
    before = file.read_bytes()
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--steps", 1) == 2
    assert f"{file} is damaged or not" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {file: before}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_file_that_appears_during_the_run_is_safe_too(corpus, tmp_path, monkeypatch, name):
    real = Trainer.step

    def step(self, batch):
        if batch.step == 0:
            torch.save({"mine": 1}, tmp_path / name)
        return real(self, batch)

    monkeypatch.setattr(Trainer, "step", step)
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--steps", 3, "--checkpoint-every", 1) == 2
    assert torch.load(tmp_path / name) == {"mine": 1}


def test_a_run_shares_its_folder_with_files_of_other_names(corpus, tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--steps", 1) == 0
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_a_stall_says_what_it_waits_for_with_a_stack(logged):
    def stuck_on_a_slow_disk():
        deadline = time.monotonic() + 60
        while "still waiting" not in logged() and time.monotonic() < deadline:
            os.sched_yield()

    with Watchdog(0.05), waiting_for("the batch of step 7"):
        stuck_on_a_slow_disk()
    assert "for: the batch of step 7" in logged() and "in stuck_on_a_slow_disk" in logged()
