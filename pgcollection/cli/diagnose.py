"""``pgcollection diagnose PATH... [grid flags]``"""

import os
import sys
from itertools import takewhile
from pathlib import Path
from typing import cast

from pgcollection.cli.grid_flags import Parser, grid_arguments
from pgcollection.collector import without_collector
from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.model import MAX_WORLD_SIZE, UnreadableError
from pgcollection.diagnose.report import printable
from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse(argv)
    if options.world_size is not None and not 0 < options.world_size <= MAX_WORLD_SIZE:
        parser.error(f"--world-size must be from 1 to {MAX_WORLD_SIZE}, got {options.world_size}")
    # Paths may also follow our flags. After a flag of the training script, words are its values.
    words = [word if _is_path(word) else word.replace("_", "-") for word in argv]
    paths = [*options.paths, *map(Path, takewhile(_is_path, parser.parse_known_args(words)[1]))]
    # The log scanner uses NumPy, whose import would start an idle thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from pgcollection.diagnose.sources.evidence import read_evidence

    try:
        with without_collector():
            grid = cast(Arguments, grid_arguments(options))
            report = analyse(read_evidence(paths, options.world_size), grid)
    except (UnreadableError, GridError) as error:
        print(printable(f"{parser.prog}: {error}"), file=sys.stderr)
        return 2
    print(report.render(options.output_format))
    return report.exit_status


def _parser() -> Parser:
    parser = Parser(
        "diagnose",
        "Name the ranks to look at first in a hung or failed job, from its logs, from the files of "
        "`pgcollection stacks` or `record`, or from Flight Recorder dumps.",
    )
    parser.usage = "%(prog)s PATH... [options] [grid flags]"
    parser.epilog = "Exit status: 0 the job ended well, 1 findings, 2 neither could be shown."
    about = "a file, a folder, an archive, or - for standard input"
    parser.add_argument("paths", nargs="+", metavar="PATH", type=Path, help=about)
    parser.option("--output-format", choices=("text", "json"), default="text")
    about = "the job's size, where the files do not tell"
    parser.option("--world-size", type=int, metavar="N", help=about)
    return parser


def _is_path(word: str) -> bool:
    return word == "-" or not word.startswith("-")
