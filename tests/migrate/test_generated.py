"""Generated functions behave as before with no argument, and either follow another grid
throughout or are left. Reverting some files and fixing again ends in the same files."""

import tempfile
import textwrap

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pgcollection.testing import run_on_ranks
from tests.migrate.oracle import Oracle
from tests.migrate.projects import contents, run, write

READS = [
    "get_tensor_model_parallel_world_size()",
    "get_tensor_model_parallel_group().rank()",
    "get_pipeline_model_parallel_rank()",
    "get_pipeline_model_parallel_last_rank()",
    "get_pipeline_model_parallel_prev_rank()",
    "is_pipeline_last_stage()",
    "get_context_parallel_world_size()",
    "get_data_parallel_rank(with_context_parallel=True)",
    "get_data_parallel_src_rank()",
    "get_expert_model_parallel_world_size()",
]
#: Functions that every generated file has, each with the calls that may be made of it.
FORMS = {
    "def other(cp_group):\n    return cp_group.size() + {p}get_context_parallel_group().size()": [
        "other({p}get_model_parallel_group())"
    ],
    "def either(is_expert_group):\n    if is_expert_group:\n"
    "        return {p}get_expert_data_parallel_group().size()\n"
    "    return {p}get_data_parallel_group().size()": ["either(flag)"],
    "def send():\n    if not {p}is_pipeline_first_stage():\n"
    "        send_to_next_pipeline_rank(torch.ones(1))\n    return 1": ["send()"],
    "def mean():\n    total = {p}get_data_parallel_group_gloo().rank()\n"
    "    return total + {p}get_data_parallel_world_size()": ["mean()"],
    "def chunk(**options):\n    return len(split(torch.arange(8), **options))": [
        "chunk()",
        "len((split if flag else split)(torch.arange(8)))",
        "len(split(torch.arange(8)))",
    ],
    "def depth():\n    return {p}get_pipeline_model_parallel_world_size()\n"
    "def timed(step_func):\n    return len(step_func.__name__) + step_func()": [
        "timed(step_func=depth)"
    ],
    "class Scale(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x):\n"
    "        return x * {p}get_tensor_model_parallel_world_size()\n"
    "    @staticmethod\n    def backward(ctx, grad):\n        return grad": [
        "int(Scale.apply(torch.ones(1)))"
    ],
    "def stages(count):\n    found = 0\n    for i in range(count):\n"
    "        last = {p}is_pipeline_last_stage(ignore_virtual=False, vp_stage=i)\n"
    "        found += last\n    return found": ["stages(2)"],
    "def given(group=None):\n    group = group or {p}get_tensor_model_parallel_group()\n"
    "    return group.size()": ["given()", "given({p}get_model_parallel_group())"],
}
HEAD = """\
import torch
from megatron.core.inference.communication_utils import send_to_next_pipeline_rank
from megatron.core.tensor_parallel import split_tensor_into_1d_equal_chunks as split
"""
IMPORTS = {
    "mpu.": "from megatron.core import mpu",
    "ps.": "import megatron.core.parallel_state as ps",
    "megatron.core.parallel_state.": "import megatron.core",
    "": "from megatron.core.parallel_state import *",
}
EXPRESSIONS = [
    "{} + {}",
    "(flag and {} or {})",
    "({} if flag else {})",
    "(not {}) * {}",
    "sum({} for _ in range(flag)) - {}",
    "(lambda: {})() * max(1, {})",
    "len([{} for _ in range(2) if {}])",
]
SIMPLE = ["out.append({})", "out += [{}]  # note", "flag = bool({})", "out.append(f'{{({})}}')"]
COMPOUND = [
    "if {e}:\n{a}\nelse:\n{b}",
    "if flag:\n{a}\nelif {e}:\n{b}",
    "if flag:\n{a}\n    return out\nif True:\n{b}",
    "for _ in range(flag):\n{a}\nelse:\n{b}",
    "try:\n{a}\nexcept AssertionError:\n    out.append('none')\nfinally:\n{b}",
    "try:\n{a}\nexcept Exception:\n    out.append('none')",
    "if {p}is_initialized():\n{a}",
    "def inner(flag=flag, out=out):\n{a}\nif flag:\n    inner()",
]
#: How a body is wrapped, and how it is then called.
SHAPES = [
    ("def f{n}(flag):\n{body}", "f{n}(flag)"),
    ("def f{n}(flag, *rest, key=1, **options):\n{body}", "f{n}(flag, 1, other=2)"),
    ("class C{n}:\n    def run(self, flag):\n{deep}", "C{n}().run(flag)"),
    ("class C{n}:\n    @staticmethod\n    def run(flag):\n{deep}", "C{n}.run(flag)"),
    (
        "class B{n}:\n    def __init__(self, x):\n        self.x = x\n"
        "class C{n}(B{n}):\n    def __init__(self, *args):\n        super().__init__(*args)\n"
        "    def run(self, flag):\n{deep}",
        "C{n}(1).run(flag)",
    ),
]


def indented(text):
    return textwrap.indent(text, "    ")


@st.composite
def programs(draw):
    prefix = draw(st.sampled_from(list(IMPORTS)))
    forms = draw(st.lists(st.sampled_from(list(FORMS)), max_size=2, unique=True))
    atoms = [prefix + read for read in READS]
    atoms += [call.format(p=prefix) for form in forms for call in FORMS[form]] * 4
    head = f"{HEAD}{IMPORTS[prefix]}\n"
    definitions = "".join(f"{form.format(p=prefix)}\n" for form in forms)

    def expression(depth):
        if depth == 0 or draw(st.booleans()):
            return draw(st.sampled_from(atoms))
        return draw(st.sampled_from(EXPRESSIONS)).format(*(expression(depth - 1) for _ in "ab"))

    def block(depth):
        return "\n".join(statement(depth) for _ in range(draw(st.integers(1, 2))))

    def statement(depth):
        if depth == 0 or draw(st.booleans()):
            return draw(st.sampled_from(SIMPLE)).format(expression(2))
        first, second = indented(block(depth - 1)), indented(block(depth - 1))
        return draw(st.sampled_from(COMPOUND)).format(e=expression(1), a=first, b=second, p=prefix)

    files, entries = {}, []
    for n in range(draw(st.integers(1, 3))):
        body = indented(f"out = []\n{block(draw(st.integers(0, 2)))}\nreturn out")
        definition, call = draw(st.sampled_from(SHAPES))
        text = definition.format(n=n, body=body, deep=indented(body))
        earlier = "".join(f"import part{index}\n" for index in range(n))
        files[f"part{n}.py"] = f"{head}{earlier}\n\n{definitions}{text}\n"
        last = f"part{n}.{call.format(n=n)}"
        atoms += [f"len(str({last}))"] * 3
        entries.append(f"import part{n}\ndef f{n}(flag):\n    return {last}\n")
    return files | {"m.py": head + "".join(entries)}, len(entries)


def check_generated_programs(examples):
    oracle, followed = Oracle(), []

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(programs(), st.sampled_from([(), (), ("--unsafe-fixes",)]), st.randoms())
    def check(program, flags, random):
        files, count = program
        command = ["fix", "--no-respect-gitignore", *flags]
        calls = {f"f{n}": f"f{n}(0, **given), f{n}(1, **given)" for n in range(count)}
        with tempfile.TemporaryDirectory() as root:
            write(root, files)
            original = contents(root)
            expected = {name: oracle.results(root, call) for name, call in calls.items()}
            assert run(root, *command).status < 2
            for name, call in calls.items():
                followed.append(oracle.takes_collection(root, name))
                oracle.check(root, call, expected[name], flags, followed[-1])

            fixed = contents(root)
            write(root, {name: data for name, data in original.items() if random.random() < 0.5})
            assert run(root, *command).status < 2
            assert contents(root) == fixed

    check()
    assert len(followed) / 4 < sum(followed) < len(followed)


def test_generated_programs():
    run_on_ranks(check_generated_programs, 1, args=(40,), timeout=600)


@pytest.mark.slow
def test_many_generated_programs():
    run_on_ranks(check_generated_programs, 1, args=(500,), timeout=3000)
