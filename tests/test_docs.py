"""Runs every Python block of the manual.

A comment on the line above a block says how: `<!-- ranks: 4 -->` on that many Gloo ranks,
`<!-- pytest -->` as a test file. Any other block runs in a process of its own.
The example of each public docstring runs on 4 ranks.
"""

import importlib
import inspect
import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgcollection.testing import megatron_on_cpu, run_on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (ranks: \d+|pytest) -->\n)?```python\n(.*?)^```", re.M | re.S)
BLOCKS = [
    pytest.param(*match.groups(), id=f"{page.name}-{number}")
    for page in PAGES
    for number, match in enumerate(BLOCK.finditer(page.read_text(encoding="utf-8")), 1)
]


def public_objects():
    for name in ("", ".diagnose", ".sync", ".testing"):
        package = importlib.import_module(f"pgcollection{name}")
        yield from ((name, getattr(package, name)) for name in package.__all__)


PUBLIC = dict(public_objects())
# These start ranks of their own.
EXAMPLES_RUN = {"run_on_ranks": None, "grid_pg_collection": "pytest"}
BLOCKS += [
    pytest.param(EXAMPLES_RUN.get(name, "ranks: 4"), textwrap.dedent(code), id=name)
    for name, value in PUBLIC.items()
    for code in re.findall(r"```python\n(.*?) *```", inspect.getdoc(value), re.S)
]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function_documents_its_arguments_and_has_an_example(name):
    function = inspect.unwrap(PUBLIC[name])
    docstring = inspect.getdoc(function)
    if inspect.isfunction(function):
        assert "Example:" in docstring
        arguments = inspect.getargs(function.__code__).args
        for argument in arguments if name not in ("grid_pg_collection",) else ():
            assert f"{argument}:" in docstring


@pytest.mark.parametrize(("how", "code"), BLOCKS)
def test_example_runs(how, code, tmp_path):
    ranks = int(how.split()[1]) if how and how.startswith("ranks") else None
    if "reduce_moe_losses(" in code and torch.__version__ < "2.9":
        pytest.skip("Gloo lacks ReduceOp.AVG")

    def run():
        os.chdir(tmp_path)
        if ranks is None:
            dist.destroy_process_group()
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
                del os.environ[name]
        if how == "pytest":
            Path("test_example.py").write_text(code, encoding="utf-8")
            return pytest.main(["-q", "-p", "no:cacheprovider", "test_example.py"])
        exec(compile(code, "example", "exec"), {"__name__": "__main__"})
        return 0

    with megatron_on_cpu():
        assert set(run_on_ranks(run, ranks or 1, timeout=180)) == {0}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
