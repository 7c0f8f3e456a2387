import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from patchmill.train.job.isolation import IsolatedError, OutOfTimeError, isolated

WORK = """
import os, signal, subprocess, sys, tempfile, time
from pathlib import Path

def then(ending):
    print("noise")
    yield tempfile.mkdtemp()
    exec(ending)

def linger(path):
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(path).write_text(f"{os.getpid()} {sleeper.pid} ")
    time.sleep(600)
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "isolated_work.py").write_text(WORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return __import__("isolated_work")


def have_ended(pids):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if all(
                psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE for pid in pids if psutil.pid_exists(int(pid))
            ):
                return True
        except psutil.NoSuchProcess:
            continue
    return False


def test_a_result_comes_back_whatever_lies_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit('a user file must shadow nothing')")
    monkeypatch.chdir(tmp_path)
    assert list(isolated(divmod, 7, 2)) == [(3, 1)]


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("os.abort()", "was killed by SIGABRT"),
        ("os._exit(3)", "exited with 3"),
        ("sys.exit(75)", "exited with 75"),
        ("1 / 0", "raised ZeroDivisionError: division by zero"),
    ],
)
def test_what_came_before_a_failure_is_kept_and_nothing_is_left(work, capfd, ending, told):
    results = isolated(work.then, ending)
    folder = next(results)
    with pytest.raises(IsolatedError, match=told):
        next(results)
    assert not os.path.exists(folder) and capfd.readouterr().out == ""  # noqa: PTH110


def test_the_time_limit_ends_what_the_work_has_started_too(work, tmp_path):
    with pytest.raises(OutOfTimeError, match="did not finish in 5 s"):
        list(isolated(work.linger, tmp_path / "pids", seconds=5))
    assert have_ended((tmp_path / "pids").read_text().split())


def test_the_work_does_not_outlive_a_parent_that_is_killed(work, tmp_path):
    script = "import isolated_work as w, patchmill.train.job.isolation as i; list(i.isolated(w.linger, 'pids'))"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as parent:
        while not ((tmp_path / "pids").exists() and (pids := (tmp_path / "pids").read_text().split())):
            assert parent.poll() is None
            time.sleep(0.01)
        parent.send_signal(signal.SIGKILL)
    assert have_ended(pids)
