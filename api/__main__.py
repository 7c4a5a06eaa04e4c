"""`python -m treadle`, the same as the `treadle` command."""

import sys

from .cli.main import main

if __name__ == "__main__":
    sys.exit(main())
