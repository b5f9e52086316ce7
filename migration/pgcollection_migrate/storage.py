"""Write files so that a reader never sees a part of one, and no edit of the user's is lost."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.syntax.source import SourceFile


def write_atomically(path: Path, data: bytes) -> None:
    target = path.resolve()  # A symbolic link stays one.
    # The name is the same on each run, so that the next one takes over what a killed run left.
    draft = target.with_name(f".{target.name}.pgcollection.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise FileError(path, f"cannot be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def replace_all(changes: Sequence[tuple[SourceFile, SourceFile]]) -> None:
    """Write each new content over the old, in order. A write that fails takes back the others."""
    written = []
    try:
        for old, new in changes:
            _replace(old, new)
            written.append((old, new))
    except (FileError, KeyboardInterrupt):
        for old, new in reversed(written):
            with contextlib.suppress(FileError):  # It was saved since, and is now the user's.
                _replace(new, old)
        raise


def _replace(old: SourceFile, new: SourceFile) -> None:
    if SourceFile.read(old.path).encoded() != old.encoded():
        raise FileError(old.path, "was saved while `fix` ran, so run it again")
    write_atomically(new.path, new.encoded())
