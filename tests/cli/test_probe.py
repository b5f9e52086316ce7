import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import megatron.core  # noqa: F401  (Once, not in every rank.)
import pytest
import torch.distributed as dist

import pgcollection.cli.probe
from pgcollection import plan_grid
from pgcollection.cli import main
from pgcollection.testing import run_on_ranks

pytestmark = pytest.mark.any_release

TP2_PP2 = "--tp 2 --pp 2"


def probe(line, ranks=4, sabotage=None):
    """Every rank's status, and all that the ranks printed."""

    def on_rank():
        if sabotage:
            real = dist.all_reduce
            dist.all_reduce = lambda tensor, group: sabotage(real, tensor, group)
        words = (line(dist.get_rank()) if callable(line) else line).split()
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            return main(["probe", *words]), output.getvalue()

    statuses, outputs = zip(*run_on_ranks(on_rank, ranks), strict=True)
    return set(statuses), "".join(outputs)


def results(table):
    rows = table.split("\n\n")[1].splitlines()[2:]
    return {row.split()[0]: row.split("  ")[-1].strip() for row in rows}


@pytest.mark.parametrize("extra", ["", "--share-communicators"])
def test_a_sound_grid_passes_with_a_latency_for_every_group(extra, tmp_path):
    line = f"--cp 2 --pp 2 --ep 2 --hierarchical-context-parallel-sizes 2 1 --lr 1 {extra}"
    statuses, output = probe(f"{line} --output-format json --output-file {tmp_path}/report")
    assert (tmp_path / "report").read_text() == output
    report = json.loads(output)
    fields = {field["field"]: field for field in report["fields"]}
    assert (statuses, report["version"], report["ok"]) == ({0}, 1, True)
    assert {"tp", "pp", "ep", "embd", "hcp[1]", "tp_dp", "dp_cp_gloo"} <= fields.keys()
    assert all(field["latency_seconds"] > 0 for field in fields.values())
    plan = plan_grid(4, pipeline_model_parallel_size=2)
    assert fields["pp"]["slowest_group"] in plan.groups("pp")


def test_a_grid_on_part_of_the_job():
    statuses, output = probe(
        "--rank-offset 1 --local-world-size 2 --disable-gloo-process-groups", 3
    )
    if "cannot use rank_offset" in output:
        pytest.skip("this release has no rank_offset")
    assert statuses == {0}
    assert set(results(output).values()) == {"ok"}
    assert "dp_gloo" not in results(output)


def test_a_wrong_sum_names_the_group_and_the_rank():
    def corrupt(all_reduce, tensor, group):
        all_reduce(tensor, group=group)
        if dist.get_rank() == 3 and group.group_desc == "EMBEDDING_GROUP":
            tensor[1:2] += 1

    statuses, output = probe(TP2_PP2, sabotage=corrupt)
    assert statuses == {1}
    assert {name: r for name, r in results(output).items() if r != "ok"} == {"embd": "FAILED"}
    assert output.endswith("embd [1, 3], rank 3: wrong sums [2, 7, 20], expected [2, 6, 20]\n")


def test_a_hang_names_the_group_and_blames_no_later_one():
    def stall(all_reduce, tensor, group):
        if dist.get_rank() == 2 and group.group_desc == "PIPELINE_MODEL_PARALLEL_GROUP":
            threading.Event().wait()
        all_reduce(tensor, group=group)

    statuses, output = probe(f"{TP2_PP2} --timeout 4", sabotage=stall)
    assert statuses == {1}
    assert [results(output)[name] for name in ("tp", "pp", "mp")] == ["ok", "FAILED", "not tried"]
    assert output.endswith("\n\nFAILED pp [0, 2], ranks 0, 2: hung for 4 s\n")


def test_a_rank_that_falls_silent_is_named():
    def lose_rank_one():
        if dist.get_rank() == 1:
            threading.Thread.join = lambda *args: sys.exit()
        else:
            pgcollection.cli.probe._FAREWELL = timedelta(milliseconds=1)
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()) as output:
            main(["probe", "--timeout", "2"])
        return output.getvalue()

    assert "After 6 s, rank 1 had not arrived" in run_on_ranks(lose_rank_one, 2)[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ep 3", "2 % 3 = 2"),
        ("--world-size 8", "the job has 2 ranks"),
        (lambda rank: f"--tp {rank + 1}", "tensor_model_parallel_size"),
    ],
)
def test_a_bad_grid_is_reported_once_and_fails_everywhere(line, message):
    statuses, output = probe(line, 2)
    assert statuses == {2}
    assert output.count("error on rank") == 1
    assert message in output


def test_without_a_launcher_it_says_how_to_start(capsys, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(SystemExit):
        main(["probe"])
    assert "torchrun --nproc-per-node" in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    done = subprocess.run(
        [sys.executable, *f"{torchrun} --nproc-per-node 2 -m pgcollection probe --tp 2".split()],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 ranks: tp 2\n") == 1
    assert done.stdout.endswith("groups gave the right sum.\n")
