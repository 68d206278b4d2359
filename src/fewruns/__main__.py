"""``python -m fewruns`` is the ``fewruns`` command."""

import sys

from fewruns.cli import main

if __name__ == "__main__":
    sys.exit(main())
