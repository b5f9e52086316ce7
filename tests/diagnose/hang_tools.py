"""Shared by the tests of `preflight`, `record` and `diagnose`."""

import io
import json
import os
import signal
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest import mock

import pytest
import torch

from pgcollection.cli import main
from pgcollection.diagnose.preflight.coordinator import import_ahead

DEADLINE = 90
needs_gloo_average = pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo lacks ReduceOp.AVG")


def command(*words):
    """(exit status, standard output, standard error) of the command, run in this process."""
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.dict(os.environ), redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit_:
            status = exit_.code
    return status, out.getvalue(), err.getvalue()


def json_report(name, *words):
    status, out, err = command(name, "--output-format", "json", *words)
    assert out, err
    return {"status": status, **json.loads(out)}


def diagnose(directory, *flags):
    return json_report("diagnose", directory, *flags)


def suspects(*words):
    """Also where the command finds nothing to analyse."""
    status, out, _ = command("diagnose", "--output-format", "json", *words)
    assert status in (1, 2)
    return json.loads(out)["suspects"] if out else []


def preflight(*words, world_size=4):
    import_ahead()  # Once, and not in the fork of each command.
    return json_report("preflight", "--world-size", world_size, "--jobs", 2, *words)


def verdicts(report):
    return [(finding["kind"], finding["groups"]) for finding in report["findings"]]


def sides(report):
    (finding,) = report["findings"]
    return [(side["ranks"], side["action"]) for side in finding["sides"]]


def kill_when(condition):
    """Within a rank: `kill -9` it once the condition holds, however stuck its main thread is."""

    def watch():
        while not condition():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def run_until_it_dies(function, world_size=4):
    """A faulty job may finish, raise, abort or be killed; its files must tell the cause anyway."""
    from pgcollection.testing import run_on_ranks

    with suppress(RuntimeError):
        run_on_ranks(function, world_size, timeout=DEADLINE)
