"""``python -m pgcollection``, which is also how torchrun starts a subcommand."""

import sys

from pgcollection.cli import main

if __name__ == "__main__":
    sys.exit(main())
