import sys

from patchmill.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
