import subprocess
import sys

import pytest
from training import TINY, make_corpus


@pytest.mark.parametrize(
    ("limit", "flags", "told"),
    [
        ("-f 8", ["--steps", 400, "--checkpoint-every", 400], "metrics.jsonl: File too large"),
        ("-v 8000000", ["--identities", 900, "--views", 40, "--width", 64], "use the batch of 224"),
        ("-v 8000000", ["--width", 100_000], "cannot be made in"),
    ],
)
@pytest.mark.slow
def test_a_limit_of_the_shell_ends_a_run_with_its_cause(tmp_path, limit, flags, told):
    corpus = make_corpus(tmp_path, views=(2,) * 1000).path
    words = [sys.executable, "-m", "patchmill.train", corpus, "--out", tmp_path / "run", *TINY, *flags]
    script = f'ulimit {limit}; exec "$@"'
    done = subprocess.run(
        ["bash", "-c", script, "-", *map(str, words), "--validate-every=0"], capture_output=True, text=True
    )
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 2 and "Traceback" not in done.stderr and last.startswith("error: ")
    assert told in last or ("events.out" in last and "File too large" in told)
