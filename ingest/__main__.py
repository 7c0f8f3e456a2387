import sys

from patchmill.ingest import command
from patchmill.ingest.base import entry

if __name__ == "__main__":
    parser = entry.new_parser("python -m patchmill.ingest", command.__doc__)
    command.add_arguments(parser)
    sys.exit(entry.run(parser))
