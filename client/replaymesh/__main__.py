"""`python -m replaymesh` is the `replaymesh` command."""

import sys

from replaymesh.cli import main

if __name__ == "__main__":
    sys.exit(main())
