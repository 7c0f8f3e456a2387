"""Forked workers give what a plain loop would, and do not outlive their parent."""

import os
import signal
import subprocess
import sys

import pytest

from patchmill.ingest.base.processes import forked_map

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

WAITING = """
import os, signal
from patchmill.ingest.base.processes import forked_map

def wait(_):
    os.write(1, b".")
    signal.pause()

list(forked_map(wait, range(2), 2))
"""


def test_results_come_in_order_from_other_processes():
    unpicklable = [lambda n=n: n for n in range(9)]
    values, processes = zip(*forked_map(lambda item: (item(), os.getpid()), unpicklable, 3), strict=True)
    assert values == tuple(range(9)) and os.getpid() not in processes


def test_an_error_is_raised_in_its_turn():
    results = forked_map(lambda n: 6 // n, [3, 2, 0, 1], 2)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_work_of_a_killed_worker_is_done_again():
    parent = os.getpid()

    def square(n):
        if n == 2 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n

    assert list(forked_map(square, range(5), 2)) == [0, 1, 4, 9, 16]


def test_workers_end_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", WAITING], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b".."
        process.kill()
        assert process.communicate(timeout=60)[0] == b""  # the pipe ends only once no worker holds it
