import importlib
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.any_release

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["", ".diagnose", ".sync", ".testing"])
def test_every_public_name_loads(name):
    package = importlib.import_module(f"pgcollection{name}")
    assert all(callable(getattr(package, name)) for name in package.__all__)
    assert set(package.__all__) <= set(dir(package))


@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_it_works_when_installed_outside_the_checkout(source, tmp_path):
    if source.startswith("git") and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", site, source], check=True, timeout=120)

    def run(*command):
        return subprocess.check_output(
            [sys.executable, *command],
            cwd=site,
            env={"PYTHONPATH": str(site)},
            text=True,
            timeout=60,
        )

    packages = {path.parent.name for path in site.glob("*/py.typed")}
    assert packages == {"pgcollection", "pgcollection_migrate"}
    assert not (site / "migration").exists()
    assert run("-c", "import pgcollection; print(pgcollection.__file__)").startswith(str(site))
    assert "tp 2 × dp 2" in run("bin/pgcollection", "plan", "--world-size", "4", "--tp", "2")
    assert "check" in run("bin/pgcollection-migrate", "--help")
