"""`check` says where a collection stops within the project, and mocks hold nothing back."""

import pytest

from tests.migrate.projects import MPU, contents, findings, fix, run, write

pytestmark = pytest.mark.any_release

TAKER = """\
from pgcollection import resolve_process_groups
def size(*, pg_collection=None):
    return resolve_process_groups(pg_collection, owner="size", required=["tp"]).tp.size()
"""
STOPS = {
    "def f(pg_collection): size(pg_collection=pg_collection)": [],
    "def f(pg_collection): size()": [("PG010", "f")],
    "def f(pg_collection, options): size(**options)": [("PG013", "f")],
    "def f(pg_collection): register(size)": [("PG013", "f")],
    "def h(): size()\ndef g(): h()\ndef f(pg_collection): g()": [("PG013", "h")],
    "def h(): size()\ndef f(pg_collection):\n  with use_process_groups(pg_collection): h()": [],
    "def main(): size()": [],
    f"{MPU}def g(group=None): return group or mpu.get_model_parallel_group()\n"
    "def f(pg_collection): g(), g(pg_collection.mp)": [("PG013", "f")],
}


@pytest.mark.parametrize("source", STOPS)
def test_each_stop_is_reported(tmp_path, source):
    write(tmp_path, TAKER + source)
    found = [(item["code"], item["scope"]) for item in findings(tmp_path) if not item["guarded"]]
    assert found == STOPS[source]


def test_a_collection_that_nobody_passes_is_a_note(tmp_path):
    write(tmp_path, f"{TAKER}def main(): size()")
    result = run(tmp_path, "check", "--update-allowlist")
    assert result.status == 0
    assert "m.py:2:27: PG014 (note) `size` takes a collection, which no call" in result.out
    assert "size" not in (tmp_path / "pgcollection-allowlist.txt").read_text()
    assert run(tmp_path, "check", "--output-format=github").out.startswith("::notice ")
    write(tmp_path, {"user.py": "from m import size\nsize(pg_collection=groups)"})
    assert "PG014" not in run(tmp_path, "check").out


@pytest.mark.parametrize(
    ("path", "mock"),
    [
        ("test_lib.py", "patch('megatron.core.parallel_state.get_tensor_model_parallel_rank')"),
        ("tests/helpers.py", "patch('lib.mpu')"),
        ("conftest.py", f"{MPU}monkeypatch.setattr(mpu, 'get_tensor_model_parallel_rank', int)"),
    ],
)
def test_a_mock_in_a_test_is_named_and_holds_nothing_back(tmp_path, path, mock):
    source = f"{MPU}def f(): return mpu.get_tensor_model_parallel_rank()"
    write(tmp_path, {"lib.py": source, path: mock})
    result = fix(tmp_path)
    assert b"pg_collection.tp.rank()" in contents(tmp_path)["lib.py"]
    assert f"{path}:{mock.count(chr(10)) + 1}: this test replaces" in result.out
