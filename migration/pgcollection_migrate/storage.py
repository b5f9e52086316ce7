"""Write a file so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from pgcollection_migrate.errors import FileError


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise FileError(path, f"cannot be written: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
