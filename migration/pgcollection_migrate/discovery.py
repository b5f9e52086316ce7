"""From the paths on the command line to the files of a project."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pathspec import GitIgnoreSpec

from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.errors import FileError, UsageError
from pgcollection_migrate.settings import Settings
from pgcollection_migrate.syntax.scopes import Module

_Item = TypeVar("_Item")
_Patterns = tuple[tuple[Path, GitIgnoreSpec], ...]
_NEVER_SEARCHED = frozenset(
    {"__pycache__", "__pypackages__", "_build", "dist", "node_modules", "site-packages", "venv"}
)


@dataclasses.dataclass
class Workspace:
    """``targets`` are the files asked for. The project also holds the rest of their packages."""

    paths: list[Path]
    project: Project
    targets: list[Module]
    errors: list[FileError]


def open_workspace(paths: Sequence[Path], settings: Settings, *, force_exclude: bool) -> Workspace:
    errors: list[FileError] = []
    walker = _Walker(settings, errors)
    named = [path for path in paths if not (force_exclude and walker.excludes(path))]
    files = dict.fromkeys(file for path in named for file in walker.files(path))
    targets = list(_read(progress(list(files), "Reading"), errors))

    packages = dict.fromkeys(filter(None, map(_top_package, {file.parent for file in files})))
    unnamed = [top for top in sorted(packages) if not any(map(top.is_relative_to, named))]
    others = [file for top in unnamed for file in _Walker(settings, []).files(top)]
    context = _read([file for file in others if file not in files], [])

    folders = [path if path.is_dir() else path.parent for path in named]
    roots = [_import_root(path) for path in [*packages, *folders]]
    roots += [settings.root, settings.root / "src"]
    return Workspace(named, Project([*targets, *context], dict.fromkeys(roots)), targets, errors)


def progress(items: Sequence[_Item], doing: str) -> Iterable[_Item]:
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm  # Importing it takes as long as checking a small project.

    return tqdm(items, desc=doing, unit="file", delay=0.5, leave=False)


def _read(files: Iterable[Path], errors: list[FileError]) -> Iterator[Module]:
    for file in files:
        try:
            yield Module.read(file)
        except FileError as error:
            errors.append(error)


def _top_package(folder: Path) -> Path | None:
    top = None
    while (folder / "__init__.py").exists() and folder != folder.parent:
        top, folder = folder, folder.parent
    return top


def _import_root(folder: Path) -> Path:
    top = _top_package(folder)
    root = top.parent if top else folder
    return root.parent if root.name == "megatron" else root  # a namespace package


class _Walker:
    def __init__(self, settings: Settings, errors: list[FileError]) -> None:
        self.settings = settings
        self.errors = errors
        self.excluded: _Patterns = ((settings.root, _compile(settings.exclude, "exclude")),)

    def excludes(self, path: Path) -> bool:
        return _matches(self.excluded, path, path.is_dir())

    def files(self, path: Path) -> Iterator[Path]:
        """A file or folder that is named is taken, whatever the patterns say of it."""
        if not path.is_dir():
            return iter([path])
        root = self.settings.root
        above = [folder for folder in reversed(path.parents) if folder.is_relative_to(root)]
        inherited = tuple(item for folder in above for item in self._gitignore(folder))
        return self._walk(path, () if _matches(inherited, path, True) else inherited)

    def _walk(self, folder: Path, ignored: _Patterns) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.errors.append(FileError(folder, f"cannot be read: {error.strerror}"))
            return
        ignored += self._gitignore(folder)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (is_folder or entry.name.endswith(".py")) or entry.is_symlink():
                continue
            path = folder / entry.name
            if _matches(ignored, path, is_folder) or _matches(self.excluded, path, is_folder):
                continue
            if entry.is_file():
                yield path
            elif is_folder and not _is_never_searched(path):
                yield from self._walk(path, ignored)

    def _gitignore(self, folder: Path) -> _Patterns:
        file = folder / ".gitignore"
        if not self.settings.respect_gitignore or not file.is_file():
            return ()
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        return ((folder, _compile(lines, str(file))),)


def _is_never_searched(folder: Path) -> bool:
    by_name = folder.name in _NEVER_SEARCHED and not (folder / "__init__.py").exists()
    return by_name or folder.name.startswith(".") or (folder / "pyvenv.cfg").exists()


def _compile(lines: Iterable[str], origin: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None


def _matches(patterns: _Patterns, path: Path, is_folder: bool) -> bool:
    """The deepest file that has a say decides, as in git."""
    for base, spec in reversed(patterns):
        if len(spec) and path.parts[: len(base.parts)] == base.parts:
            relative = "/".join(path.parts[len(base.parts) :])
            verdict = spec.check_file(relative + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
