import platform
import subprocess
import sys

import pytest


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_is_kept_is_not_faulted_in_again():
    program = """
import resource
from patchmill.train.engine import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 20_000_000 for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

faults(), print(faults()), keep_freed_memory(), faults(), print(faults())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    returned, kept = map(int, printed.split())
    assert kept <= returned / 10
