"""Work in a process of its own, so that a crash or a hang is a message here, and what it did to the GPU ends with it.

Unlike `multiprocessing`, this never runs the caller's main script again.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log, log_to_stderr


class IsolatedError(PatchmillError):
    """The message continues a sentence that names the work: "was killed by SIGSEGV"."""


class OutOfTimeError(IsolatedError):
    pass


def isolated(function: Callable[..., Any], *arguments: object, seconds: float | None = None) -> Iterator[Any]:
    """What the function returns or, if it is a generator, what it yields: that much comes even if it then fails."""
    with tempfile.TemporaryDirectory(prefix="patchmill-", ignore_cleanup_errors=True) as folder:
        (Path(folder) / "task").write_bytes(pickle.dumps((function, arguments, log.isEnabledFor(logging.INFO))))
        (Path(folder) / "results").touch()
        status = _run(folder, seconds)
        with (Path(folder) / "results").open("rb") as results, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(results)
        if (Path(folder) / "failure").exists():
            raise IsolatedError((Path(folder) / "failure").read_text().strip())
    if status is None:
        raise OutOfTimeError(f"did not finish in {seconds:.0f} s")
    if status:
        raise IsolatedError(f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}")


def _run(folder: str, seconds: float | None) -> int | None:
    """Its temporary files go into `folder`, and its output to stderr. Whatever it has started ends with it."""
    command, environment = [sys.executable, "-P", "-m", __name__, folder], os.environ | {"TMPDIR": folder}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=2, process_group=0) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _serve(folder: Path) -> NoReturn:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    with (folder / "results").open("wb", buffering=0) as results:
        try:
            function, arguments, talkative = pickle.loads((folder / "task").read_bytes())
            if talkative:
                log_to_stderr()
            returned = function(*arguments)
            for result in returned if isinstance(returned, Generator) else [returned]:
                results.write(pickle.dumps(result))
        except PatchmillError as error:
            (folder / "failure").write_text(f"was refused: {error}")
        except Exception as error:
            traceback.print_exc()
            (folder / "failure").write_text(f"raised {type(error).__name__}: {error}")
    sys.stdout.flush()
    os._exit(0)  # unloading torch takes a second, and can hang on a GPU that has failed


def _end_with_the_parent() -> None:
    os.read(0, 1)  # nothing is ever sent, so this returns when the parent has gone
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
