import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import TINY, make_corpus, metrics, patchmill

from patchmill.train.run.metrics import MetricsLog

# None in `sys.modules` is Python's own way to say that a package is missing. Protobuf comes with TensorBoard.
WITHOUT_TENSORBOARD = """
import sys
sys.modules["tensorboard"] = sys.modules["google.protobuf"] = None
from patchmill.tools.cli import main
sys.exit(main(sys.argv[1:]))
"""


def test_a_run_without_tensorboard_is_the_same_and_does_not_mention_it(tmp_path, capsys):
    training = "train", make_corpus(tmp_path).path, *TINY, "--steps", 4, "--out"
    command = [sys.executable, "-c", WITHOUT_TENSORBOARD, *map(str, training), tmp_path / "bare"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "tensorboard" not in (ended.stdout + ended.stderr).replace(str(tmp_path), "").lower()

    capsys.readouterr()
    assert patchmill(*training, tmp_path / "full") == 0
    assert ended.stderr.count("warning") == capsys.readouterr().err.count("warning")
    assert metrics(tmp_path / "bare") == metrics(tmp_path / "full")
    assert [len(list((tmp_path / run).glob("events.*"))) for run in ("bare", "full")] == [0, 1]


def test_resuming_drops_the_steps_past_the_checkpoint_from_both_logs(tmp_path):
    for checkpoint, steps, loss in (0, [1, 2, 3, 4], 5.0), (2, [3], 7.0):
        log = MetricsLog(tmp_path, checkpoint)
        for step in steps:
            log.write(step, loss=loss, fpr95=None)
        log.close()
    wanted = [(1, 5.0), (2, 5.0), (3, 7.0)]
    assert [(line["step"], line["loss"]) for line in metrics(tmp_path)] == wanted
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == wanted
    assert events.Tags()["scalars"] == ["loss"]
