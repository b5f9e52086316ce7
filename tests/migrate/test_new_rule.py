"""A new rule is one file. This one is dropped into a copy of the package, with no other edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pgcollection_migrate
from tests.migrate.projects import MPU, write

pytestmark = pytest.mark.any_release

RULE = '''
    from pgcollection_migrate.edits import Fix, Replace
    from pgcollection_migrate.rules.base import MigrationRule, Violation

    class ForkSize(MigrationRule):
        """A fork of Megatron has another name for the tensor-parallel size."""

        code = "PG999"
        name = "fork-size"
        words = ("get_tp_size",)

        def check(self, reference):
            if reference.call and reference.member in self.words:
                return Violation(self, reference, reference.member, "tp")

        def fix(self, violation):
            return Fix((Replace(violation.node, "$groups.tp.size()"),))
'''


def test_a_rule_is_found_and_gets_the_planners_work_for_free(tmp_path):
    package = tmp_path / "site/pgcollection_migrate"
    shutil.copytree(Path(pgcollection_migrate.__file__).parent, package)
    write(package, {"rules/fork_size.py": RULE})
    write(tmp_path / "project", f"{MPU}def f(): return mpu.get_tp_size()\ndef g(): return f()\n")

    def migrate(*arguments):
        command = [sys.executable, "-m", "pgcollection_migrate", *arguments]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path])}
        child = subprocess.run(
            command, cwd=tmp_path / "project", env=environment, capture_output=True
        )
        return child.stdout.decode()

    assert "PG999 [*] `get_tp_size`" in migrate("check")
    assert "another name" in migrate("explain", "fork-size")
    assert "Fixed 1 read" in migrate("fix")
    fixed = (tmp_path / "project/m.py").read_text()
    assert "return pg_collection.tp.size()" in fixed
    assert "return f(pg_collection=pg_collection)" in fixed
