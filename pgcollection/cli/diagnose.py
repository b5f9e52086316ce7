"""``pgcollection diagnose DIR``"""

import argparse
import sys
from pathlib import Path

from pgcollection.diagnose.directory import diagnose_directory
from pgcollection.diagnose.model import MAX_WORLD_SIZE, UnreadableError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pgcollection diagnose",
        description="Name the first cause of a hang, from the traces of `pgcollection record` or "
        "from torch's Flight Recorder dumps. The job may still be stuck.",
        epilog="Exit status: 0 no finding, 1 findings, 2 not all could be analysed.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="holds one file a rank")
    parser.add_argument("--output-format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--world-size", type=int, metavar="N", help="the job's size, where the files do not tell"
    )
    options = parser.parse_args(argv)
    if options.world_size is not None and not 0 < options.world_size <= MAX_WORLD_SIZE:
        parser.error(f"--world-size must be from 1 to {MAX_WORLD_SIZE}, got {options.world_size}")
    try:
        report = diagnose_directory(options.directory, options.world_size)
    except UnreadableError as error:
        print(f"pgcollection diagnose: {error}", file=sys.stderr)
        return 2
    print(report.render(options.output_format))
    return report.exit_status
