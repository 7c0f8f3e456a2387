"""What a real GPU would refuse, get wrong now and then, or do slowly without a word."""

import os
import traceback
from pathlib import Path

MIXED_DEVICES, RACE, HIDDEN_COPY, HOST_SYNC = "mixed devices", "race", "hidden copy", "host sync"
UNSUPPORTED = "unsupported"


class Fault(RuntimeError):
    pass


def fault(kind, what):
    """Raise it, and also write it to $SIMULATED_LOG, since the product may catch it and fall back."""
    message = f"{kind}: {what}"
    if log := os.environ.get("SIMULATED_LOG"):
        with Path(log).open("a") as file:
            print(f"{message} (met at {culprit()})", file=file)
    raise Fault(message)


def culprit():
    """The innermost line on the stack that is neither a library's nor the simulated GPU's."""
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if not any(part in name for part in ("/lib/python", "/simulated_gpu/", "<")):
            return f"{'/'.join(Path(name).parts[-2:])}:{line}"
    return "an unknown place"
