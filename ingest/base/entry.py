"""How every command starts and ends: a user's mistake is a message and exit status 2, never a traceback."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log_to_stderr

Command = Callable[[argparse.Namespace], int | None]


def new_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    # An abbreviation that works today could clash with a later flag.
    return argparse.ArgumentParser(prog, description=description, allow_abbrev=False)


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    about = "replace the output even if another program wrote it, or it holds work that this command will not redo"
    parser.add_argument("--overwrite", action="store_true", help=about)


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Parse, and call the `command` that the parser holds as a default."""
    arguments = parser.parse_args(argv)
    command: Command = arguments.command
    log_to_stderr()
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):  # a label or a file name may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        status = command(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except PatchmillError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 2
