import json
import os
import re
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pgcollection import plan_grid
from pgcollection.cli import main
from pgcollection.cli.grid_flags import Parser, grid_arguments
from pgcollection.testing import run_on_ranks

SVG = "{http://www.w3.org/2000/svg}"
SAMPLE = "--world-size 8 --tp 2 --pp 2 --rank 5 --gpus-per-node 4 --output-format json"


@pytest.fixture
def plan(capsys):
    def run(line, status=0):
        try:
            actual = main(["plan", *shlex.split(line)])
        except SystemExit as stop:
            actual = stop.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run


def rows(table):
    cells = (re.split(r"\s{2,}", line) for line in table.split("\n\n")[1].splitlines()[2:])
    return {first: rest for first, *rest in cells}


def arguments(line):
    return grid_arguments(Parser("plan", "").parse(shlex.split(line)))


def test_the_table_has_every_group(plan):
    out, err = plan("--world-size 128 --tp 2 --pp 4 --ep 8")
    assert out.startswith("128 ranks: tp 2 × dp 16 × pp 4\n  experts: tp 2 × ep 8 × dp 2 × pp 4\n")
    assert rows(out)["dp"] == ["16", "8", "0, 2, 4, ..., 30"]
    assert rows(out)["embd"] == ["2", "32", "0, 96"]
    assert set(rows(out)) == {field for field in plan_grid(1).fields if "gtp" not in field}
    unshared, shared = re.search(r"holds (\d+) NCCL communicators, or (\d+)", out).groups()
    assert int(unshared) > int(shared) > 0
    assert err == ""


def test_the_groups_of_one_rank(plan):
    out = plan("--world-size 8 --tp 2 --pp 2 --rank 5 --gpus-per-node 4").out
    assert "Rank 5: tp 1, dp 0, pp 1, on node 1" in out
    assert rows(out)["tp"] == ["2", "1", "4-5", "1"]
    assert rows(out)["pp"] == ["2", "1", "1, 5", "0-1"]
    assert rows(out)["pos_embd"] == ["not a member"]


def test_the_heading_has_the_extent_and_the_virtual_stages(plan):
    out = plan("--world-size 8 --rank-offset 4 --local-world-size 4 --pp 2 --vpp 3").out
    assert out.startswith("4 ranks (4-7 of 8): dp 2 × pp 2, 3 virtual stages a rank\n")
    assert "--world-size is required" in plan("--nnodes 1:4 --nproc-per-node 8", status=2).err


def test_json_holds_the_whole_plan(plan):
    line = "--world-size 20 --rank-offset 4 --local-world-size 16 --cp 4 --pp 2"
    out = plan(f"{line} --hierarchical-context-parallel-sizes 2 2 --output-format json").out
    expected = plan_grid(
        20,
        rank_offset=4,
        local_world_size=16,
        context_parallel_size=4,
        pipeline_model_parallel_size=2,
        hierarchical_context_parallel_sizes=[2, 2],
    )
    groups = {name: field["groups"] for name, field in json.loads(out)["fields"].items()}
    assert groups == {name: expected.groups(name) for name in expected.fields}


def test_json_keeps_to_version_1(plan):
    sample = json.loads(Path(__file__).with_name("plan_v1.json").read_text())
    document = json.loads(plan(SAMPLE).out)
    assert document.pop("communicators").keys() == sample.pop("communicators").keys()
    assert document == sample
    assert sample["fields"]["dp"]["groups"] == [[5, 7]]


@pytest.mark.parametrize(
    ("line", "tp", "warning"),
    [
        ("--tp 4", "no", None),
        ("--tp 3", "4 of 16", "4 of 16 tensor-parallel groups (tp)"),
        ("--tp 2 --order dp-tp-pp", "yes", "24 of 24 tensor-parallel groups (tp)"),
        ("--tp 2 --etp 16", "no", "3 of 3 expert tensor-parallel groups"),
    ],
)
def test_groups_that_cross_nodes(plan, line, tp, warning):
    out, err = plan(f"--world-size 48 --gpus-per-node 8 {line}")
    assert (rows(out)["tp"][-1], rows(out)["dp"][-1]) == (tp, "yes")
    assert err.count("warning:") == bool(warning)
    assert warning is None or warning in err


def test_a_pasted_command_line(plan):
    pasted = """torchrun --nproc_per_node=8 --nnodes 16 --node_rank 3 -m pretrain_gpt --
        --tensor_model_parallel_size 2 --pipeline-model-parallel-size=4 --lr 3e-4 --seed -1
        --expert-model-parallel-size 8 --tp-comm-overlap --sequence-parallel --num-layers 32
        --pipeline-model-parallel-layout 'Et*3|(tt|)*29,m|L' --data-path 0.5 a_b 0.5 c
        --rl-inference-tensor-model-parallel-size 8 --wandb-exp-name 'my run'"""
    assert plan(pasted) == plan("--world-size 128 --gpus-per-node 8 --tp 2 --pp 4 --ep 8")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--use-tp-pp-dp-mapping", {"order": "tp-cp-ep-pp-dp"}),
        ("--disable-gloo-process-groups", {"create_gloo_process_groups": False}),
        ("--num-virtual-stages-per-pipeline-rank 3", {"virtual_pipeline_model_parallel_size": 3}),
        ("--num-virtual-stages-per-pipeline-rank 1", {}),
        (
            "--pp 2 --num-layers 11 --account-for-loss-in-pipeline-split "
            "--num-layers-per-virtual-pipeline-stage 2",
            {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 3},
        ),
        (
            "--tp 2 --cp 3 --sequence-parallel --tensor-parallel-num-weight-shards 8 "
            "--tensor-parallel-num-sequence-shards 4 --expert-tensor-parallel-num-weight-shards 4",
            {
                "tensor_model_parallel_size": 2,
                "gtp_remat_size": 4,
                "expert_gtp_remat_size": 2,
                "gtp_remat_num_sequence_shards": 2,
                "context_parallel_size": 6,
            },
        ),
        ("--high_priority_stream_groups dp_cp", {"high_priority_stream_groups": ["dp_cp"]}),
    ],
)
def test_arguments_are_derived_as_megatron_derives_them(line, expected):
    assert arguments(line) == expected


def test_no_flag_of_the_installed_megatron_is_taken_for_a_typo():
    if find_spec("megatron.training") is None:
        pytest.skip("this release's wheel lacks the training flags")
    import megatron.core  # noqa: F401  (Once, for all tests.)

    def real_flags():
        from megatron.training.arguments import add_megatron_arguments

        return list(add_megatron_arguments(ArgumentParser())._option_string_actions)

    [flags] = run_on_ranks(real_flags, 1)
    parser = Parser("plan", "")
    # Megatron itself refuses the first, and the second hides the sizes.
    others = {*flags} - {*parser._option_string_actions, "--model-parallel-size", "--yaml-cfg"}
    assert len(others) > 500
    assert grid_arguments(parser.parse(sorted(others))) == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tensor-model-paralel-size 2", "Did you mean --tensor-model-parallel-size?"),
        ("--encoder-tp 2 --llm-tp=2 --llm-offset 4", "--encoder-tp, --llm-tp, --llm-offset give"),
        ("--tensor_parallel_size=2", "Did you mean --tensor-model-parallel-size?"),
        ("--pipeline-model-parallel 2", "Did you mean --pipeline-model-parallel-size?"),
        ("--context-parallel 2", "Did you mean --context-parallel-size?"),
        ("--use-tp-dp-pp-mapping", "Did you mean --use-tp-pp-dp-mapping?"),
        ("--ep-size 2", "Did you mean --ep?"),
        ("--TP 2", "Did you mean --tp?"),
        ("-pp 2", "Did you mean --pp?"),
        ("\N{EM DASH}cp 2", "Did you mean --cp?"),
        ("--gpu-per-node 8", "Did you mean --gpus-per-node?"),
        ("--dp 2", "what the other sizes leave over"),
        ("'--tp 2 --pp 2'", "Remove the quotes"),
        ("--yaml-cfg gpt.yaml", "is not read"),
        ("model.tensor_model_parallel_size=4", "Write --tensor-model-parallel-size 4"),
        ("--tp $TP", "invalid int value"),
        ("--tp 0", "at least 1"),
        ("--ep 3", "8 % 3 = 2"),
        ("--rank 8", "ranks are 0 to 7"),
        ("--order tp-dp --use-tp-pp-dp-mapping", "Drop one"),
        ("--num-layers 5 --num-layers-per-virtual-pipeline-stage 0", "at least 1"),
        ("--pp 2 --num-layers 5 --num-layers-per-virtual-pipeline-stage 1", "5 % 2 = 1"),
        ("--world-size 0", "positive integer"),
        ("--world-size 99999999999", "above the limit"),
        ("--world-size 32768 --output-format svg", "at most 16384 ranks"),
        ("--output-file /dev/null/plan.svg", "Not a directory"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(plan, line, message):
    out, err = plan(f"--world-size 8 {line}", status=2)
    assert message in err
    assert out == ""


@pytest.mark.parametrize("world_size", [8, 1024])
def test_the_picture_colours_ranks_by_group(plan, tmp_path, world_size):
    file = tmp_path / "grid.svg"
    assert plan(f"--world-size {world_size} --tp 2 --pp 2 --rank 5 --output-file {file}").out == ""
    grid = plan_grid(world_size, tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    picture = ElementTree.parse(file).getroot()
    panels = {panel.get("id"): panel for panel in picture.iterfind(f".//{SVG}g[@id]")}
    assert list(panels) == ["tp", "dp", "pp"]
    for field, panel in panels.items():
        cells = panel.findall(f"{SVG}rect[{SVG}title]")
        colours = [{cells[rank].get("fill") for rank in ranks} for ranks in grid.groups(field)]
        assert all(len(colour) == 1 for colour in colours)
        assert len(set.union(*colours[:32])) == len(colours[:32])
        assert [i for i, cell in enumerate(cells) if cell.get("stroke")] == grid.ranks(field, 5)
        assert len({(cell.get("x"), cell.get("y")) for cell in cells}) == world_size
        assert max(int(cell.get("x")) for cell in cells) < int(picture.get("width")) - 36


def test_the_command_imports_no_torch_and_ends_quietly_on_a_closed_pipe():
    command = [sys.executable, "-X", "importtime", "-m", "pgcollection", "plan", "--world-size"]
    line = shlex.join([*command, "8192", "--output-format", "json"]) + " | head -c 13"
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=60)
    assert done.stdout == '{"version": 1'
    assert "pgcollection.grid" in done.stderr
    assert not re.search("torch|megatron|Error", done.stderr)


@pytest.mark.parametrize(
    "flag", ["--vllm_tensor_parallel_size", "--sglang-pipeline-parallel-size", "--rollout-tp-size"]
)
def test_another_tools_flag_is_passed_over(flag, capsys):
    assert main(["plan", "--world-size", "8", "--tp", "2", flag, "4"]) == 0
    assert "tp 2 × dp 4" in capsys.readouterr().out


@pytest.mark.parametrize("words", ["plan --world-size 4 --tp 2", "plan --help", "probe --help"])
def test_it_prints_where_stdout_is_ascii(words):
    command = [sys.executable, "-m", "pgcollection", *words.split()]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, timeout=60)
    assert done.returncode == 0


@pytest.mark.parametrize("flag", ["--tp-model-parallel-size", "--moe-tensor-parallel-size"])
def test_an_axis_is_no_other_tool(flag, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--world-size", "8", flag, "2"])
    assert "Did you mean" in capsys.readouterr().err
