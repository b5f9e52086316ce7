import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.groups.oracle import MINOR

HERE = Path(__file__).parent


@pytest.mark.skipif(MINOR != 21, reason="the changes are written for 0.21")
def test_the_announced_changes_break_nothing_and_a_lost_name_costs_one_feature(tmp_path):
    path = os.pathsep.join([str(HERE.parents[1] / "examples"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, HERE / "next_megatron.py", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=900
    )
    assert done.stdout.count("passed") == 5, done.stdout + done.stderr
