import sys

from patchmill.ingest.base import entry
from patchmill.train import command

if __name__ == "__main__":
    parser = entry.new_parser("python -m patchmill.train", command.__doc__)
    command.add_arguments(parser)
    sys.exit(entry.run(parser))
