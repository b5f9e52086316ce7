"""Run pgcollection-migrate on four published projects, and time it against ``ast.parse``.

    python benchmarks/migrate.py [--only search|rewrite|speed] [--differences] [--keep DIRECTORY]

It downloads the projects into .cache/, which needs Python 3.12 for megatron-core 0.21.0. Every
rewrite is made on a copy, compiled, linted with ruff's F rules, and fixed a second time.
"""

import argparse
import ast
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

from pgcollection.accessors import ACCESSORS

CACHE = Path(__file__).parents[1] / ".cache/projects"
CORE = "megatron-core==0.21.0"
DOWNSTREAM = ("verl==0.9.1", "megatron-bridge==0.8.0", "nemo-aligner==0.7.0")
MODES = {"default": (), "unsafe": ("--unsafe-fixes",)}
#: What a collection cannot express, whoever writes the code.
NO_EQUIVALENT = ("virtual-stage", "no-field", "private-global")
PLAIN_SEARCH = re.compile(
    rf"\b({'|'.join(ACCESSORS)}|use_mpu_process_groups)\b"
    r"|(?:mpu|parallel_state|ps)\.(_[A-Z_]+|(?:get_|is_pipe)\w+)"
)


def download(requirement: str) -> Path:
    target = CACHE / requirement.replace("==", "-")
    if not target.exists():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(target)]
        subprocess.run([sys.executable, "-m", "pip", *install, requirement], check=True)
    return target


def migrate(root: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "pgcollection_migrate", *arguments]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if result.returncode > 1 or "Traceback" in result.stderr:
        sys.exit(f"{root}: {result.stderr}")
    return result.stdout


def findings(root: Path, *flags: str) -> list[dict]:
    return json.loads(migrate(root, "check", "--output-format=json", *flags))


def sources(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in sorted(root.rglob("*.py"))}


def lint(root: Path) -> Counter:
    options = ["--isolated", "--no-cache", "--select=F", "--output-format=json"]
    command = [sys.executable, "-m", "ruff", "check", "--target-version=py312", *options]
    found = json.loads(subprocess.run(command, cwd=root, capture_output=True).stdout)
    return Counter((item["filename"], item["code"]) for item in found)


def rewrite(original: Path, copy: Path, flags: tuple[str, ...]) -> tuple[dict, Counter]:
    """One row of results, and the reads left by reason."""
    shutil.copytree(original, copy)
    before, known, old = findings(copy), lint(copy), sources(copy)
    summary = migrate(copy, "fix", *flags)
    new = sources(copy)
    changed = [path for path in new if new[path] != old[path]]
    for path in changed:
        compile(new[path], str(path), "exec")
    migrate(copy, "fix", *flags)
    left = Counter(item["reason"] for item in findings(copy, *flags) if not item["guarded"])
    unguarded = sum(not item["guarded"] for item in before)
    row = {
        "guarded": len(before) - unguarded,
        "unguarded": unguarded,
        "fixed": unguarded - left.total(),
        "keep accessor": sum(map(int, re.findall(r"as the fallback of (\d+)", summary))),
        "left": left.total(),
        "files": len(changed),
        "new F": (lint(copy) - known).total(),
        "second run": sum(data != new[path] for path, data in sources(copy).items()),
    }
    return row, left


def show_rewrites(projects: dict[str, Path], scratch: Path) -> None:
    rows, reasons = [], {}
    for name, root in projects.items():
        for mode, flags in MODES.items():
            row, reasons[name, mode] = rewrite(root, scratch / f"{root.name}-{mode}", flags)
            rows.append({"project": name, "mode": mode, **row})
    print(tabulate(rows, headers="keys"), end="\n\n")
    every = sum(reasons.values(), Counter())
    table = [[why, *(left[why] for left in reasons.values())] for why, _ in every.most_common()]
    headers = [f"{name.partition('=')[0]}\n{mode}" for name, mode in reasons]
    print(tabulate(table, headers=["left because", *headers]), end="\n\n")
    for mode in MODES:
        chosen = [row for row in rows if row["mode"] == mode and row["project"] != CORE]
        fixed, total = (sum(row[key] for row in chosen) for key in ("fixed", "unguarded"))
        impossible = sum(reasons[name, mode][why] for name in DOWNSTREAM for why in NO_EQUIVALENT)
        print(
            f"downstream, {mode}: {fixed} of {total} fixed ({fixed / total:.0%}); "
            f"{fixed / (total - impossible):.0%} of the {total - impossible} with an equivalent"
        )


def show_differences(root: Path, verbose: bool) -> None:
    """Compare with a text search, line by line, and say what each difference is."""
    found = {(item["path"], item["line"]) for item in findings(root) if item["code"] != "PG008"}
    kinds: dict[str, list[str]] = {}
    for path, data in sources(root).items():
        text = data.decode()
        lines = text.split("\n")
        searched = {number for number, line in enumerate(lines, 1) if PLAIN_SEARCH.search(line)}
        ours = {line for file, line in found if file == str(path)}
        if path.match("core/parallel_state.py") or searched == ours:
            continue
        code = _lines_of_code(text)
        for number in sorted(searched ^ ours):
            kind = code.get(number, "text only: import, definition, string or comment")
            kind = "check only" if number in ours else kind
            kinds.setdefault(kind, []).append(f"{path}:{number}: {lines[number - 1].strip()}")
    print(f"{root.name}: {len(found)} lines with a read")
    for kind, places in sorted(kinds.items()):
        print(f"  {len(places):4} {kind}")
        for place in places if verbose else ():
            print(f"         {place}")


def _lines_of_code(text: str) -> dict[int, str]:
    """The lines on which the search matches a name in an expression."""
    return {
        node.end_lineno: "text only: a name in code"
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Name | ast.Attribute)
        and (match := PLAIN_SEARCH.search(ast.unparse(node)))
        and ast.unparse(node).endswith(match[0])
    }


def cpu_seconds(root: Path, *arguments: str) -> float:
    """Of the whole process, with the interpreter's start."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    migrate(root, *arguments)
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


def show_speed(original: Path, scratch: Path, repeats: int = 3) -> None:
    """The least of each, since other work on the machine can only add time."""
    rows = []
    for copies in (1, 10):
        times: dict[str, list[float]] = {"ast.parse": [], "check": [], "fix": []}
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                root = Path(folder)
                for index in range(copies):
                    shutil.copytree(original, root / f"copy{index}")
                times["ast.parse"].append(parse_seconds(root))
                times["check"].append(cpu_seconds(root, "check"))
                times["fix"].append(cpu_seconds(root, "fix"))
        best = {name: min(values) for name, values in times.items()}
        ratios = {f"{name} / parse": best[name] / best["ast.parse"] for name in ("check", "fix")}
        rows.append({"files": copies * len(sources(original)), **best, **ratios})
    print("\nCPU seconds on megatron-core", tabulate(rows, "keys", floatfmt=".2f"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("search", "rewrite", "speed"))
    parser.add_argument("--differences", action="store_true", help="list each, not only count")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="for the rewritten copies")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the projects' own invalid escapes
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch, projects = Path(folder), {}
        for name in (*DOWNSTREAM, CORE):  # Outside the checkout, its settings do not apply.
            projects[name] = Path(shutil.copytree(download(name), scratch / download(name).name))
        if arguments.only in (None, "search"):
            for root in projects.values():
                show_differences(root, arguments.differences)
        if arguments.only in (None, "rewrite"):
            show_rewrites(projects, arguments.keep or scratch)
        if arguments.only in (None, "speed"):
            show_speed(projects[CORE], scratch)
    print(f"\n({time.monotonic() - started:.0f} s)")


if __name__ == "__main__":
    main()
