"""The command line: exit status, formats, settings, the allowlist, and files as they are saved."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pgcollection_migrate.reasons import ASSUMPTIONS
from tests.migrate.projects import MPU, contents, findings, fix, run, write

pytestmark = pytest.mark.any_release

HERE = Path(__file__).parent
READ = "mpu.get_tensor_model_parallel_group()"
ONE_READ = f"{MPU}\n\ndef f():\n    return {READ}\n"
GUARDED = f"{MPU}def f(group=None):\n    return group or {READ}\n"
SAMPLE = (
    f"{MPU}mpu.get_model_parallel_group()\nclass A:\n    def f(self):\n        {READ}, {READ}\n"
)
ALLOWLIST = "pgcollection-allowlist.txt"


def paths(root, *arguments):
    return sorted({item["path"] for item in findings(root, "--respect-gitignore", *arguments)})


def test_guarded_reads_fail_only_under_strict(tmp_path):
    write(tmp_path, GUARDED)
    assert run(tmp_path, "check").status == 0
    assert "1 more guarded" in run(tmp_path, "check").out
    assert run(tmp_path, "check", "--strict").status == 1
    write(tmp_path, {"pyproject.toml": "[tool.pgcollection]\nstrict = true"})
    assert run(tmp_path, "check").status == 1
    assert run(tmp_path, "check", "--no-strict").status == 0


def test_formats(tmp_path):
    write(tmp_path, {"a,b\n::error.py": ONE_READ})
    text = run(tmp_path, "check")
    assert text.status == 1
    assert text.out.startswith(r"a,b\n::error.py:5:16: PG001 [*] `get_tensor_model_parallel_group`")
    [line] = run(tmp_path, "check", "--output-format=github").out.splitlines()
    assert line.startswith("::error title=pgcollection (PG001),file=a%2Cb%0A%3A%3Aerror.py,line=5,")
    assert "get_tensor_model_parallel_group" in run(tmp_path, "check", "--statistics").out
    [row] = findings(tmp_path, "--statistics")
    assert (row["unguarded"], row["guarded"], row["fixable"]) == (1, 0, 1)


def test_explain(tmp_path):
    assert "pg_collection.tp" in run(tmp_path, "explain", "pg001").out
    unknown = run(tmp_path, "explain", "PG999")
    assert unknown.status == 2
    assert "PG001" in unknown.err


def test_the_reference_states_every_assumption():
    reference = " ".join((HERE.parents[1] / "docs/migrating.md").read_text().split())
    for assumption, meaning in ASSUMPTIONS.items():
        assert f"| `{assumption}` | {meaning} |" in reference


def git(root, *arguments, **options):
    subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True, **options)


def test_git_says_what_is_ignored(tmp_path):
    names = ["a.py", "tracked.py", "local.py", "sub/b.py", "sub/c.py"]
    write(tmp_path, dict.fromkeys(names, ONE_READ))
    git(tmp_path, "init")
    git(tmp_path / "sub", "init")
    git(tmp_path, "add", "tracked.py")
    rules = {".gitignore": "tracked.py", ".git/info/exclude": "local.py", "sub/.gitignore": "c.py"}
    write(tmp_path, rules)
    assert paths(tmp_path) == ["a.py", "sub/b.py", "tracked.py"]


def test_without_git_the_files_are_still_checked(tmp_path, monkeypatch):
    write(tmp_path, ONE_READ)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = run(tmp_path, "check", "--update-allowlist")
    assert (result.status, "1 more on the allowlist" in result.out) == (0, True)
    assert "git is not installed" in result.err
    assert run(tmp_path, "check", "--no-respect-gitignore").err == ""


def test_a_notebook_is_named_as_not_checked(tmp_path):
    write(tmp_path, {"a.py": "", "run.ipynb": "{}"})
    for arguments in (["check"], ["fix"], ["check", "run.ipynb"]):
        result = run(tmp_path, *arguments)
        assert (result.status, "run.ipynb: warning: a notebook is not checked" in result.err) == (
            0,
            True,
        )


def test_git_applies_the_diff(tmp_path):
    files = {
        "a b/m.py": ONE_READ,
        "crlf.py": ONE_READ.replace("\n", "\r\n").encode(),
        "end.py": ONE_READ.rstrip(),
    }
    for folder in ("applied", "fixed"):
        write(tmp_path / folder, files)
    git(tmp_path / "applied", "init")
    git(
        tmp_path / "applied", "apply", input=run(tmp_path / "applied", "fix", "--diff").out.encode()
    )
    fix(tmp_path / "fixed")
    assert contents(tmp_path / "applied") == contents(tmp_path / "fixed")


def test_the_hook_runs_on_the_packages_that_it_installs(tmp_path):
    """pre-commit runs `pip install . ADDITIONAL_DEPENDENCIES`."""
    [hook] = yaml.safe_load((HERE.parents[1] / ".pre-commit-hooks.yaml").read_text())
    flag, *requirements = hook["additional_dependencies"]
    assert flag == "--no-deps"
    for requirement in [*requirements, "pgcollection", "pgcollection_migrate"]:
        name = requirement.partition(">")[0]
        (tmp_path / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    write(
        tmp_path / "project",
        {"m.py": ONE_READ, "pyproject.toml": "[tool.pgcollection]\nexclude = ['x']"},
    )
    command = [sys.executable, "-S", "-m", "pgcollection_migrate", *shlex.split(hook["entry"])[1:]]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    child = subprocess.run(
        [*command, "--statistics", "m.py"],
        cwd=tmp_path / "project",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (child.returncode, child.stderr) == (1, "")
    assert "Found 1 global read" in child.stdout


def test_discovery(tmp_path):
    names = ["a.py", "gen/b.py", "p/c.py", "p/keep.py", "old/d.py", ".venv/e.py", "env/f.py"]
    write(tmp_path, dict.fromkeys(names, ONE_READ))
    settings = "[tool.pgcollection]\nexclude = ['old']"
    ignores = {".gitignore": "gen/\nkeep.py", "p/.gitignore": "c.py\n!keep.py"}
    write(tmp_path, {"pyproject.toml": settings, "env/pyvenv.cfg": "", **ignores})
    assert paths(tmp_path) == ["a.py", "p/keep.py"]
    assert paths(tmp_path, "--exclude=a.py,p") == []
    assert len(paths(tmp_path, "--no-respect-gitignore")) == 4
    assert paths(tmp_path, "gen", "old/d.py") == ["gen/b.py", "old/d.py"]
    assert paths(tmp_path, "--ignore=PG001") == []

    [hook] = yaml.safe_load((HERE.parents[1] / ".pre-commit-hooks.yaml").read_text())
    _, *arguments = shlex.split(hook["entry"])
    assert run(tmp_path, *arguments, "old/d.py").status == 0
    assert run(tmp_path, *arguments, "old/d.py", "a.py").status == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("[tool.pgcollection]\nexlude = []", "no key 'exlude'"),
        ("[tool.pgcollection]\nexclude = 'a'", "list of strings"),
        ("[tool.pgcollection]\nignore = ['E501']", "'E501' is not a code"),
        ("[tool.pgcollection]\nassume = ['all']", "'all' is not an assumption"),
        ("[tool.pgcollection]\nmegatron-version = 'new'", "'new' is no range"),
        ("[tool", "pyproject.toml"),
    ],
)
def test_bad_settings(tmp_path, settings, cause):
    write(tmp_path, {"pyproject.toml": settings})
    result = run(tmp_path, "check")
    assert result.status == 2
    assert cause in result.err


def test_flags_name_the_settings_and_the_allowlist(tmp_path):
    write(tmp_path, {"m.py": ONE_READ, "lax.toml": "[tool.pgcollection]\nignore = ['PG001']"})
    assert run(tmp_path, "check", "--config=lax.toml").status == 0
    assert "does not exist" in run(tmp_path, "check", "--allowlist=a.txt").err
    assert run(tmp_path, "check", "--allowlist=a.txt", "--update-allowlist").status == 0
    assert (run(tmp_path, "check", "--allowlist=a.txt").status, run(tmp_path, "check").status) == (
        0,
        1,
    )
    write(tmp_path, "")
    stale = run(tmp_path, "check", "--allowlist=a.txt", "--output-format=github")
    assert stale.out.startswith("::error title=pgcollection (stale),file=a.txt")


def test_stored_settings_may_have_a_line_length(tmp_path):
    write(tmp_path, {"pyproject.toml": "[tool.pgcollection]\nline-length = 100", "m.py": ""})
    assert run(tmp_path, "check").status == 0


class TestAllowlist:
    @pytest.fixture
    def root(self, tmp_path):
        write(
            tmp_path,
            {"my models/m.py": SAMPLE, ALLOWLIST: (HERE / "allowlist_v1.txt").read_bytes()},
        )
        (tmp_path / ".git").mkdir()
        return tmp_path

    @pytest.mark.parametrize("version", [1, 2, 3])
    def test_every_version_is_read_and_the_last_is_written(self, root, version):
        write(root, {ALLOWLIST: (HERE / f"allowlist_v{version}.txt").read_bytes()})
        assert run(root, "check").status == 0
        assert run(root / "my models", "check", "m.py").status == 0
        (root / ALLOWLIST).unlink()
        assert run(root, "check", "--update-allowlist").status == 0
        assert (root / ALLOWLIST).read_bytes() == (HERE / "allowlist_v3.txt").read_bytes()

    def test_newer_codes_only_warn_until_version_1_is_updated(self, root):
        call = "from megatron.core.tensor_parallel import broadcast_data\nbroadcast_data(1, 2, 3)\n"
        write(root, {"call.py": call})
        result = run(root, "check")
        assert (result.status, "PG009 (warning)" in result.out) == (0, True)
        assert run(root, "check", "--output-format=github").out.startswith("::warning ")
        assert run(root, "check", "--update-allowlist", "my models").status == 0
        assert (run(root, "check").status, findings(root)) == (0, [])
        write(root, {"call.py": f"{call}broadcast_data(4, 5, 6)\n"})
        assert run(root, "check").status == 1

    @pytest.mark.parametrize(
        "source",
        [
            "from megatron.core.models.gpt import GPTModel\nGPTModel(**options)",
            "from megatron.core.inference.communication_utils import send_to_next_pipeline_rank\n"
            "send_to_next_pipeline_rank(x)",
            f"{MPU}def f(is_expert_group): return None if is_expert_group else {READ}",
            f"{GUARDED.replace('group=', 'pg_collection=').replace('group or', 'pg_collection or')}"
            "def g(pg_collection): register(f), f(pg_collection)",
        ],
    )
    def test_newer_kinds_only_warn_until_version_2_is_updated(self, root, source):
        write(root, {"new.py": source, ALLOWLIST: (HERE / "allowlist_v2.txt").read_bytes()})
        result = run(root, "check")
        assert (result.status, result.out.count("(warning)")) == (0, 1)
        write(root, {ALLOWLIST: (HERE / "allowlist_v3.txt").read_bytes()})
        assert run(root, "check").status == 1

    def test_the_kinds_that_version_2_knew_still_fail(self, root):
        call = "from megatron.core.tensor_parallel import broadcast_data\nbroadcast_data(1, 2, 3)\n"
        write(root, {"call.py": call, ALLOWLIST: (HERE / "allowlist_v2.txt").read_bytes()})
        assert run(root, "check").status == 1

    def test_a_link_stays_a_link(self, root):
        (root / ALLOWLIST).rename(root / "shared.txt")
        (root / ALLOWLIST).symlink_to("shared.txt")
        assert run(root, "check", "--update-allowlist").status == 0
        assert (root / ALLOWLIST).is_symlink()
        assert "version 3" in (root / "shared.txt").read_text()

    def test_moved_lines_and_guarded_reads_need_no_entry(self, root):
        moved = "# one\n# two\n" + SAMPLE.replace(f"{READ}, ", f"{READ}\n        ")
        write(root, {"my models/m.py": moved, "new.py": GUARDED})
        assert run(root, "check").status == 0

    def test_one_more_read_fails(self, root):
        write(root, {"my models/m.py": f"{SAMPLE}        {READ}\n"})
        assert run(root, "check").status == 1
        assert [item["line"] for item in findings(root)] == [6]

    def test_stale_entries_are_those_of_the_paths_checked(self, root):
        write(root, {"other.py": ONE_READ})
        assert run(root, "check", "other.py", "--update-allowlist").status == 0
        assert run(root, "check").status == 0
        (root / "my models/m.py").unlink()
        assert run(root, "check", "other.py").status == 0
        result = run(root, "check")
        assert (result.status, result.out.count("stale entry")) == (1, 2)

    def test_a_broken_file_keeps_its_entries(self, root):
        write(root, {"my models/m.py": SAMPLE + "def ("})
        assert run(root, "check", "--update-allowlist").status == 2
        assert "A.f" in (root / ALLOWLIST).read_text()

    def test_saved_on_windows(self, root):
        text = (root / ALLOWLIST).read_text().replace("\n", " \r\n")
        write(root, {ALLOWLIST: text.encode("utf-8-sig")})
        assert run(root, "check").status == 0

    @pytest.mark.parametrize(
        ("old", "new", "cause"),
        [("version 1", "version 4", "newer"), ("group 2", "group", ":5:"), ("# pg", "pg", ":1:")],
    )
    def test_damage_is_named_and_not_overwritten(self, root, old, new, cause):
        damaged = (root / ALLOWLIST).read_text().replace(old, new)
        write(root, {ALLOWLIST: damaged})
        result = run(root, "check", "--update-allowlist")
        assert (result.status, (root / ALLOWLIST).read_text()) == (2, damaged)
        assert cause in result.err


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: text.replace("\nclass", "\n\f\nclass").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_keeps_its_form(tmp_path, form):
    text = f"{MPU}\nclass A:\n    def f(self):\n        return 'é', {READ}  # ü\n"
    write(tmp_path, {"clean.py": text, "saved.py": SAVED_AS[form](text)})
    (tmp_path / "saved.py").chmod(0o751)
    assert fix(tmp_path).status == 0
    assert contents(tmp_path)["saved.py"] == SAVED_AS[form]((tmp_path / "clean.py").read_text())
    assert (tmp_path / "saved.py").stat().st_mode & 0o777 == 0o751
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("command", ["check", "fix"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x = 1\ndef f(:\n", "bad.py:2:7: error: does not parse"),
        (b"x = 1\n\ny = '\xe9'\n", "bad.py:3:1: error: cannot be decoded"),
        (MPU.encode("utf-16"), "cannot be decoded"),
        (b"x = 1\n" * 1000 + b"def f(:\n", "bad.py:1001:7: error: does not parse"),
        (b"x = 1\0", "null bytes"),
        (MPU.encode() + b"x = " + b"(" * 500 + b")" * 500, "too many nested"),
        (MPU.encode() + b"x = 1" + b"+1" * 200_000, "nested past the limit"),
        (b"#" * 3_000_000, "2 MiB"),
    ],
    ids=["syntax", "encoding", "utf-16", "long", "nul", "brackets", "chain", "size"],
)
def test_a_bad_file_is_named_and_the_others_are_done(tmp_path, command, data, message):
    write(tmp_path, {"bad.py": data, "good.py": ONE_READ})
    result = run(tmp_path, command)
    assert result.status == 2
    assert message in result.err
    assert ("good.py:5" if command == "check" else "Fixed 1 read") in result.out
    assert contents(tmp_path)["bad.py"] == data


def test_finding_no_file_is_not_silent(tmp_path):
    result = run(tmp_path, "check")
    assert (result.status, "no Python file" in result.err) == (0, True)


def test_a_missing_path(tmp_path):
    result = run(tmp_path, "check", "nowhere")
    assert result.status == 2
    assert "nowhere:1:1: error: cannot be read" in result.err


def test_long_chains_are_analysed(tmp_path):
    branches = "".join(f"    elif x == {n}:\n        return {READ}\n" for n in range(150))
    chain = f"mpu{'.a' * 400}.get_model_parallel_group(), {'not ' * 400}x and {READ}"
    write(tmp_path, f"{MPU}def f(x):\n    if x:\n        return {chain}\n{branches}")
    assert "Fixed 151 reads" in fix(tmp_path, "--assume=grid-initialized").out


def test_diff_writes_nothing_and_shows_what_fix_does(tmp_path):
    write(tmp_path, ONE_READ)
    result = run(tmp_path, "fix", "--diff")
    assert (result.status, contents(tmp_path)["m.py"].decode()) == (1, ONE_READ)
    fix(tmp_path)
    new = [line[1:] for line in result.out.splitlines()[3:] if line[0] != "-"]
    assert new == (tmp_path / "m.py").read_text().splitlines()
    assert run(tmp_path, "fix", "--diff").status == 0


def test_it_imports_neither_torch_nor_megatron_nor_the_project(tmp_path):
    write(tmp_path, f"raise SystemExit('imported')\n{ONE_READ}")
    for arguments in (["check", "--output-format=json"], ["fix"]):
        command = [sys.executable, "-X", "importtime", "-m", "pgcollection_migrate", *arguments]
        child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        imported = {line.split("|")[-1].strip() for line in child.stderr.splitlines()}
        assert "pgcollection.accessors" in imported
        assert not imported & {"torch", "megatron", "m"}
        assert child.returncode == 0 or len(json.loads(child.stdout)) == 1
