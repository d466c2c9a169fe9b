"""`python -m resumable`."""

import sys

from ._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
