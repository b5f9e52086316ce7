"""From the paths on the command line to the files of a project."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.errors import FileError, UsageError, shown, warn
from pgcollection_migrate.settings import MigrateSettings
from pgcollection_migrate.syntax.scopes import Module

_NEVER_SEARCHED = frozenset(
    {"__pycache__", "__pypackages__", "_build", "dist", "node_modules", "site-packages", "venv"}
)


class Workspace:
    """``targets`` are the files asked for. The project also holds the others under its root."""

    def __init__(self, paths: list[Path], settings: MigrateSettings, force_exclude: bool) -> None:
        self.settings = settings
        self.errors: list[FileError] = []
        try:
            self._patterns = GitIgnoreSpec.from_lines(settings.exclude)
        except ValueError as error:
            raise UsageError(f"exclude: {error}") from None
        self._asks_git = settings.respect_gitignore
        if self._asks_git and not shutil.which("git"):  # as in a slim container
            warn("git is not installed, so .gitignore is not applied")
            self._asks_git = False

        self.paths = [path for path in paths if not (force_exclude and self._excludes(path))]
        self.targets = self._read(self.paths)
        if self.paths and not self.targets and not self.errors:
            warn("there is no Python file under these paths")
        modules = self.targets
        if self.paths and not any(map(settings.root.is_relative_to, self.paths)):
            modules = self._read([settings.root], quietly=True) | self.targets
        roots = _import_roots(sorted(modules), settings.root)
        self.project = Project(map(modules.__getitem__, sorted(modules)), roots)

    def check_syntax(self) -> None:
        for module in self.targets.values():
            try:
                module.check_syntax(keep="megatron" in module.words)
            except FileError as error:
                self.errors.append(error)

    def _read(self, paths: list[Path], *, quietly: bool = False) -> dict[Path, Module]:
        """A path that is named is taken, whatever the patterns say of it."""
        files: list[Path] = []
        for path in paths:
            files += self._walk(path, self._ignored(path)) if path.is_dir() else [path]
        modules = {}
        for file in dict.fromkeys(files):
            try:
                if file.suffix != ".ipynb":
                    modules[file] = Module.read(file)
                elif not quietly:
                    warn("a notebook is not checked", f"{shown(file)}: ")
            except FileError as error:
                if not quietly:
                    self.errors.append(error)
        return modules

    def _excludes(self, path: Path) -> bool:
        if not self.settings.exclude or not path.is_relative_to(self.settings.root):
            return False
        name = path.relative_to(self.settings.root).as_posix()
        return self._patterns.match_file(f"{name}/" if path.is_dir() else name)

    def _walk(self, folder: Path, ignored: set[Path]) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            yield folder  # Reading it as a file then names it, with the cause.
            return
        for entry in entries:
            path = folder / entry.name
            if entry.is_symlink() or path in ignored or self._excludes(path):
                continue
            if entry.is_file() and path.suffix in (".py", ".ipynb"):
                yield path
            elif entry.is_dir() and not entry.name.startswith("."):
                is_foreign = entry.name in _NEVER_SEARCHED and not (path / "__init__.py").exists()
                if not is_foreign and not os.path.exists(path / "pyvenv.cfg"):
                    is_repository = (path / ".git").exists()
                    yield from self._walk(path, self._ignored(path) if is_repository else ignored)

    def _ignored(self, folder: Path) -> set[Path]:
        """What git ignores under a folder. If that is the folder itself, it was named anyway."""
        if not self._asks_git:
            return set()
        question = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
        answer = _git(folder, *question)
        if answer is None:  # Outside a repository, its .gitignore files count all the same.
            root = self.settings.root if folder.is_relative_to(self.settings.root) else folder
            with tempfile.TemporaryDirectory() as empty:
                _git(folder, "init", "--bare", "--template=", empty)
                answer = _git(folder, f"--git-dir={empty}", f"--work-tree={root}", *question)
        ignored = {folder / os.fsdecode(name) for name in (answer or b"").split(b"\0") if name}
        return set() if folder in ignored else ignored


def _import_roots(files: list[Path], root: Path) -> list[Path]:
    """The project's root, each ``src`` folder, and each folder that holds a top package."""
    found = [root]
    for folder in dict.fromkeys(file.parent for file in files):
        for above in (folder, *folder.parents):
            if above.name == "src" and above.is_relative_to(root):
                found.append(above)
        top = folder
        while (top / "__init__.py").exists() and top != top.parent:
            top = top.parent
        if top != folder:
            found.append(top.parent if top.name == "megatron" else top)  # a namespace package
    return list(dict.fromkeys(found))


def _git(folder: Path, *arguments: str) -> bytes | None:
    # A commit hook is run with variables that name the repository relative to its top.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    result = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True)
    return None if result.returncode else result.stdout
