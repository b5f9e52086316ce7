"""`fix` writes for the range of megatron-core that the project declares."""

import pytest

from tests.migrate.projects import MPU, contents, findings, fix, write

pytestmark = pytest.mark.any_release

READ = f"{MPU}def f(): return mpu.get_data_parallel_group(with_context_parallel=True)\n"
OPTIMIZER = """
    from megatron.core.optimizer import get_megatron_optimizer
    def f(config, model): return get_megatron_optimizer(config, model)
"""


def project(requirement):
    return {"pyproject.toml": f'[project]\ndependencies = ["torch", "{requirement}"]'}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (project("megatron-core>=0.16,<0.20"), "0.16 to 0.19 (declared in pyproject.toml)"),
        (project("Megatron_Core[te] >= 0.12, <= 0.17.1; python_version > '3'"), "0.16 to 0.17 ("),
        (project("megatron-core~=0.18.2"), "0.18 ("),
        (project("megatron-core==0.17.0rc0"), "0.17 ("),
        (project("megatron-core>=0.20"), "0.20 to 0.21 ("),
        (project("megatron-core>=0.30"), "0.21 ("),
        (project("megatron-core==0.13.1"), "0.16 ("),
        (project("megatron-core>=0.16.*"), "the project declares no range)"),
        (project("megatron-core"), "the project declares no range)"),
        (
            {"pyproject.toml": '[tool.poetry.dependencies]\nmegatron-core = ">=0.17,<0.19"'},
            "0.17 to",
        ),
        ({"setup.py": "setup(install_requires=['megatron-core>=0.19'])"}, "0.19 to 0.21 ("),
        (
            {
                "requirements.txt": "\ufeffmegatron-core==0.16.1\r\n# megatron-core==0.21".encode(),
                "requirements/new.txt": "megatron-core==0.18.*  # for the new cluster",
            },
            "0.16 to 0.18 (declared in requirements.txt, requirements/new.txt)",
        ),
    ],
)
def test_it_says_which_range(tmp_path, files, said):
    write(tmp_path, {"m.py": READ, **files})
    assert said in fix(tmp_path).out.splitlines()[-2]


@pytest.mark.parametrize(
    ("requirement", "flags", "field"),
    [
        (">=0.16,<0.19", [], "dp_cp"),
        (">=0.16,<0.20", [], "dp_cp_gtp_remat"),
        (">=0.16,<0.19", ["--megatron-version=0.17"], "dp_cp"),
        ("", ["--megatron-version=0.17"], "dp_cp_gtp_remat"),
        (">=0.16", ["--megatron-version=<0.19"], "dp_cp"),
    ],
)
def test_the_field_is_plain_where_no_release_has_gtp(tmp_path, requirement, flags, field):
    write(tmp_path, {"m.py": READ, **project(f"megatron-core{requirement}")})
    assert [item["field"] for item in findings(tmp_path, *flags)] == [field]
    fix(tmp_path, *flags)
    assert contents(tmp_path)["m.py"].decode().endswith(f"return pg_collection.{field}\n")


@pytest.mark.parametrize(("requirement", "has_gloo"), [(">=0.16,<0.20", False), (">=0.21", True)])
def test_the_optimizer_is_called_as_the_oldest_release_needs(tmp_path, requirement, has_gloo):
    write(tmp_path, {"m.py": OPTIMIZER, **project(f"megatron-core{requirement}")})
    fix(tmp_path)
    text = contents(tmp_path)["m.py"].decode()
    assert "pg_collection=pg_collection" in text
    assert ("use_gloo_process_groups=pg_collection is None" not in text) == has_gloo


@pytest.mark.parametrize(("requirement", "is_kept"), [("<0.19", True), (">=0.16", False)])
def test_a_conditional_asks_only_for_fields_that_megatron_has(tmp_path, requirement, is_kept):
    source = f"{MPU}def f(): return mpu.get_data_parallel_rank()"
    write(tmp_path, {"m.py": source, **project(f"megatron-core{requirement}")})
    assert ("1 kept" in fix(tmp_path).out) == is_kept
