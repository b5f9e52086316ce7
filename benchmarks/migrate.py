"""Run pgcollection-migrate on published projects, and time it against ``ast.parse``.

    python benchmarks/migrate.py [--only rewrite|speed] [--keep DIRECTORY]

It downloads the projects into .cache/, which needs Python 3.12 for megatron-core 0.21.0. Every
rewrite is made on a copy, compiled, linted with ruff's F rules but F401, and fixed a second time.
"""

import argparse
import contextlib
import io
import json
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from pgcollection_migrate import cli

CACHE = Path(__file__).parents[1] / ".cache/projects"
CORE = "megatron-core==0.21.0"
DOWNSTREAM = ("verl==0.9.1", "megatron-bridge==0.8.0", "nemo-aligner==0.7.0", "mbridge==0.15.1")
RELEASE = "--megatron-version=0.21"
MODES = {"default": (RELEASE,), "all": (RELEASE, "--unsafe-fixes")}


def download(requirement: str) -> Path:
    target = CACHE / requirement.replace("==", "-")
    if not target.exists():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(target)]
        subprocess.run([sys.executable, "-m", "pip", *install, requirement], check=True)
    return target


def migrate(root: Path, *arguments: str) -> str:
    """In this process, so that `coverage run` sees it."""
    out = io.StringIO()
    with contextlib.chdir(root), contextlib.redirect_stdout(out):
        cli.main(arguments)  # It names on stderr any file that does not parse.
    return out.getvalue()


def findings(root: Path, *flags: str) -> list[dict]:
    return json.loads(migrate(root, "check", "--output-format=json", *flags))


def sources(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in sorted(root.rglob("*.py"))}


def lint(root: Path) -> Counter:
    options = ["--isolated", "--no-cache", "--select=F", "--ignore=F401", "--output-format=json"]
    command = [sys.executable, "-m", "ruff", "check", "--target-version=py312", *options]
    found = json.loads(subprocess.run(command, cwd=root, capture_output=True).stdout)
    return Counter((item["filename"], item["code"]) for item in found)


def unguarded(root: Path, *flags: str) -> tuple[list[dict], list[dict]]:
    """The reads, and the calls that omit a group."""
    found = [item for item in findings(root, *flags) if not item["guarded"]]
    found = [item for item in found if item["severity"] != "note"]
    reads = [item for item in found if item["code"] <= "PG008"]
    return reads, [item for item in found if item not in reads]


def rewrite(original: Path, copy: Path, flags: tuple[str, ...]) -> tuple[dict, Counter]:
    """One row of results, and the reads left by reason."""
    shutil.copytree(original, copy)
    (reads, calls), known, old = unguarded(copy, *flags), lint(copy), sources(copy)
    kept = re.search(r"; (\d+) kept;", migrate(copy, "fix", *flags))
    new = sources(copy)
    changed = [path for path in new if new[path] != old[path]]
    for path in changed:
        compile(new[path], str(path), "exec")
    migrate(copy, "fix", *flags)
    reads_left, calls_left = unguarded(copy, *flags)
    row = {
        "reads": len(reads),
        "fixed": len(reads) - len(reads_left) - int(kept[1] if kept else 0),
        "kept": int(kept[1] if kept else 0),
        "left": len(reads_left),
        "calls": len(calls),
        "calls left": len(calls_left),
        "files": len(changed),
        "new F": (lint(copy) - known).total(),
        "second run": sum(data != new[path] for path, data in sources(copy).items()),
    }
    return row, Counter(item["reason"] for item in reads_left)


def show_rewrites(projects: dict[str, Path], scratch: Path) -> None:
    rows, reasons = [], {}
    for name in DOWNSTREAM:
        for mode, flags in MODES.items():
            copy = scratch / f"{projects[name].name}-{mode}"
            row, reasons[name, mode] = rewrite(projects[name], copy, flags)
            rows.append({"project": name, "mode": mode, **row})
    print(tabulate(rows, headers="keys"), end="\n\n")
    every = sum(reasons.values(), Counter())
    table = [[why, *(left[why] for left in reasons.values())] for why, _ in every.most_common()]
    headers = [f"{name.partition('=')[0]}\n{mode}" for name, mode in reasons]
    print(tabulate(table, headers=["left because", *headers]), end="\n\n")


def cpu_seconds(root: Path, *arguments: str) -> float:
    """Of the whole process, with the interpreter's start."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "pgcollection_migrate", *arguments]
    subprocess.run(command, cwd=root, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def parse_seconds(root: Path) -> float:
    """In a fresh process, and without reading the files or starting the interpreter."""
    script = (
        "import ast, pathlib, time\n"
        "files = [path.read_bytes() for path in pathlib.Path().rglob('*.py')]\n"
        "start = time.process_time()\n"
        "for data in files: ast.parse(data)\n"
        "print(time.process_time() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], cwd=root))


def show_speed(projects: dict[str, Path], scratch: Path, repeats: int) -> None:
    """The least of each, since other work on the machine can only add time."""
    rows = []
    for name, original in projects.items():
        times: dict[str, list[float]] = {"ast.parse": [], "check": [], "fix": []}
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                root = Path(shutil.copytree(original, Path(folder, "copy")))
                times["ast.parse"].append(parse_seconds(root))
                times["check"].append(cpu_seconds(root, "check"))
                times["fix"].append(cpu_seconds(root, "fix"))
        best = {command: min(values) for command, values in times.items()}
        ratios = {f"{key} / parse": best[key] / best["ast.parse"] for key in ("check", "fix")}
        rows.append({"project": name, "files": len(sources(original)), **best, **ratios})
    print("\nCPU seconds", tabulate(rows, "keys", floatfmt=".2f"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("rewrite", "speed"))
    parser.add_argument("--repeats", type=int, default=3, help="of each timing")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="for the rewritten copies")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the projects' own invalid escapes
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch, projects = Path(folder), {}
        for name in (*DOWNSTREAM, CORE):  # Outside the checkout, its settings do not apply.
            projects[name] = Path(shutil.copytree(download(name), scratch / download(name).name))
        if arguments.only in (None, "rewrite"):
            show_rewrites(projects, arguments.keep or scratch)
        if arguments.only in (None, "speed"):
            show_speed(projects, scratch, arguments.repeats)
    print(f"\n({time.monotonic() - started:.0f} s)")


if __name__ == "__main__":
    main()
