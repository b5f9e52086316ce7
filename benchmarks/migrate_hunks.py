"""Draw hunks of `fix` for a review, from projects that the codemod was not developed on.

    python benchmarks/migrate_hunks.py DIRECTORY > hunks.md

Each project is fixed with the default settings, for the range of megatron-core in its metadata. As
the manual advises, ruff then removes unused imports and formats, here on both sides. A hunk is
drawn only if it changes a function's body by more than an import.
"""

import argparse
import ast
import difflib
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

from migrate import download, migrate, sources

PROJECTS = (
    *("areal==1.0.4", "bionemo-llm==2.4.5", "mcore-bridge==1.6.5", "ms-swift==4.6.0"),
    *("rlinf==0.3.0", "siirl==0.2.0", "skyrl==0.4.0"),
)
COUNT, SEED = 40, 0


def fix(original: Path, folder: Path) -> tuple[list[Path], str]:
    """Leave the two sides in ``folder``. Give the changed files, and the range written for."""
    before, after = (Path(shutil.copytree(original, folder / side)) for side in ("before", "after"))
    metadata = next(original.glob("*.dist-info/METADATA")).read_text().splitlines()
    required = [line.split(":", 1)[1] for line in metadata if line.startswith("Requires-Dist:")]
    (after / "requirements.txt").write_text("\n".join(required))
    written_for = migrate(after, "fix").splitlines()[-2]
    old = sources(before)
    changed = [path for path, data in sources(after).items() if data != old[path]]
    options = ["--isolated", "--no-cache", "--quiet", "--line-length=120", *map(str, changed)]
    for root in (before, after) if changed else ():
        for command in (["check", "--fix-only", "--select=F401,I"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *command, *options], cwd=root)
    return changed, written_for


def body_hunks(old: list[str], new: list[str]) -> list[str]:
    """Each as the diff of its whole function, with the lines of the hunk marked."""
    tree = ast.parse("\n".join(new))
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)]
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    imported = {line for node in imports for line in range(node.lineno, node.end_lineno + 1)}
    matcher, found = difflib.SequenceMatcher(None, old, new, autojunk=False), []
    operations = list(matcher.get_opcodes())
    for hunk in matcher.get_grouped_opcodes():
        changes = [operation for operation in hunk if operation[0] != "equal"]
        lines = [j + 1 for *_, first, end in changes for j in range(first, end) if new[j].strip()]
        for function in functions:  # The outermost comes first.
            body = range(function.body[0].lineno, function.end_lineno + 1)
            if any(line in body and line not in imported for line in lines):
                shown = _diff(old, new, operations, changes, function)
                found.append(f"`{function.name}`, line {function.lineno}\n\n```diff\n{shown}\n```")
                break
    return found


def _diff(old, new, operations, marked, function) -> str:
    lines = []
    for operation in operations:
        kind, old_first, old_end, first, end = operation
        mark = "  # <== this hunk" if operation in marked else ""
        if kind != "equal" and function.lineno - 1 <= first < function.end_lineno:
            lines += [f"-{line}" for line in old[old_first:old_end]]
        for index in range(max(first, function.lineno - 1), min(end, function.end_lineno)):
            lines.append(f" {new[index]}" if kind == "equal" else f"+{new[index]}{mark}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new one, for the projects' two sides")
    directory = parser.parse_args().directory.resolve()
    warnings.simplefilter("ignore")  # the projects' own invalid escapes
    hunks = []
    for requirement in PROJECTS:
        original = download(requirement)
        folder, count = directory / original.name, len(hunks)
        changed, written_for = fix(original, folder)
        for path in changed:
            old, new = ((folder / side / path).read_text() for side in ("before", "after"))
            for hunk in body_hunks(old.split("\n"), new.split("\n")):
                hunks.append(f"{original.name}: {path}, {hunk}")
        print(f"- {folder}/{{before,after}}: {len(hunks) - count} hunks. {written_for}")
    for number, hunk in enumerate(random.Random(SEED).sample(hunks, min(COUNT, len(hunks))), 1):
        print(f"\n## {number}. {hunk}")


if __name__ == "__main__":
    main()
