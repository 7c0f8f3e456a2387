import subprocess
import sys

import h5py
import numpy as np

from patchmill.ingest.base.hdf5_writing import writing_hdf5

FILLING = """
import errno, os, pathlib, resource, signal, sys
import numpy as np
from patchmill.ingest.base.hdf5_writing import writing_hdf5

def change(file):
    group = file.create_group(str(len(file)))
    group["plain"] = values = np.arange(3000)
    group.create_dataset("packed", data=values, compression="gzip")
    file.flush()
    assert (group["plain"][:] == values).all()

path = pathlib.Path(sys.argv[1])
for limit in range(0, 100_000, 4999):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        with writing_hdf5(path) as apply:
            for _ in range(5):
                apply(change)
    except OSError as error:
        print(errno.errorcode[error.errno])
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
try:
    with writing_hdf5(path) as apply:
        apply(lambda file: [os.kill(os.getpid(), signal.SIGINT), change(file)])
except KeyboardInterrupt:
    print("interrupted")
"""


def test_the_file_is_an_ordinary_one(tmp_path):
    with writing_hdf5(tmp_path / "a.h5", libver="v110") as apply:
        apply(lambda file: file.update({"a/b": np.arange(50_000)}))
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["a/b"], np.arange(50_000))


def test_a_full_disk_and_an_interrupt_are_plain_errors(tmp_path):
    done = subprocess.run([sys.executable, "-c", FILLING, tmp_path / "a.h5"], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", ["EFBIG"] * 21 + ["interrupted"])
