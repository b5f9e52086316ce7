"""Write a small project to disk, and run pgcollection-migrate on it in this process."""

import contextlib
import dataclasses
import io
import json
import textwrap
from pathlib import Path

from pgcollection_migrate.cli import main

MPU = "from megatron.core import mpu\n"
_WITHOUT_GIT = "--no-respect-gitignore"  # Asking git takes longer than a small project does.


@dataclasses.dataclass
class Run:
    status: int
    out: str
    err: str


def write(root, files):
    """``files`` maps paths to text, or is the text of a lone m.py."""
    for name, text in ({"m.py": files} if isinstance(files, str) else files).items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        path.write_bytes(data)


def contents(root):
    files = sorted(Path(root).rglob("*.py"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def run(root, *arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with contextlib.chdir(root), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(arguments))
    return Run(status, out.buffer.getvalue().decode(), err.getvalue())


def findings(root, *arguments, notes=False):
    found = json.loads(run(root, "check", "--output-format=json", _WITHOUT_GIT, *arguments).out)
    return [item for item in found if notes or item.get("severity") != "note"]


def fix(root, *arguments):
    """Fix, and see that nothing went wrong and that a second run has nothing to add."""
    first = run(root, "fix", _WITHOUT_GIT, *arguments)
    assert first.status in (0, 1), first.err
    once = contents(root)
    run(root, "fix", _WITHOUT_GIT, *arguments)
    assert contents(root) == once
    return first
