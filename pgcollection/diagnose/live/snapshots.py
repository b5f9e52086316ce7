"""Save where the ranks stand, with py-spy, and what NCCL says of their communicators.

`sources/stacks.py` has the format.
"""

import contextlib
import json
import os
import re
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from pgcollection.diagnose.live.processes import Process, status
from pgcollection.diagnose.sources.stacks import MAGIC, VERSION

_PATIENCE_SECONDS = 60
"""For py-spy, which reads the symbols of torch's libraries, and for NCCL, which waits for dead
ranks.
"""
_RAS_PORT, _RAS_TRIES, _RAS_GREETING_SECONDS = "28028", 3, 3
_RANKS_FOR_EACH_QUERY = 256
"""NCCL's answer covers the whole job, so in a large one only some hosts ask."""
_GRID_FLAG = re.compile(r"\0--((?:tensor|pipeline|context|expert)[\w-]*parallel.size)[\0=](\d+)\b")


def save_stacks(process: Process, directory: Path, py_spy: str, interval: float) -> str:
    """Take two samples. Returns what went wrong, which the file then holds in their place."""
    (rank, world_size), host = process.place, socket.gethostname()
    fields: dict[str, object] = {"version": VERSION, "rank": rank, "world_size": world_size}
    fields |= {"job": folder_of(process, directory).name, "host": host, "time": time.time()}
    problem = ""
    try:
        about = status(process.pid)
        # In a container, the pid that the process itself knows, and that NCCL reports, is the last.
        fields |= {"pid": int(about.get("NSpid", about["Pid"])[-1]), "state": about["State"][0]}
        fields["grid"] = _grid_arguments(process.pid)
        first = _sample(py_spy, process.pid)
        time.sleep(interval)
        fields["samples"] = [first, _sample(py_spy, process.pid)]
    except (OSError, subprocess.TimeoutExpired) as error:
        fields["problem"] = problem = str(error)
    name = f"{'process' if rank is None else f'rank-{rank}'}-{host}-{process.pid}.json"
    _write(folder_of(process, directory) / name, json.dumps([MAGIC, fields]).encode() + b"\n")
    return problem


def folder_of(process: Process, directory: Path) -> Path:
    """One for each job, since a host may run several, as an actor beside a critic."""
    port = process.variables.get("MASTER_PORT")
    return directory / (f"job-{port}" if port else "job")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


def _grid_arguments(pid: int) -> dict[str, object]:
    """Of Megatron's command line, only what decides the grid."""
    line = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    grid: dict[str, object] = {f.replace("-", "_"): int(n) for f, n in _GRID_FLAG.findall(line)}
    if "\0--use-tp-pp-dp-mapping" in line:
        grid["order"] = "tp-cp-ep-pp-dp"
    return grid


def _sample(py_spy: str, pid: int) -> list[dict[str, object]]:
    """Native frames show a wait for the GPU or for peers, wherever in Python it began.

    To read them py-spy pauses the process, which it cannot do to one that is stopped or in a disk's
    hands. Some native stacks cannot be unwound.
    """
    can_pause = status(pid)["State"][0] in "RS"
    for mode in ("--native", "--nonblocking") if can_pause else ("--nonblocking",):
        command = [py_spy, "dump", "--json", mode, "--pid", str(pid)]
        result = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS)
        if result.returncode == 0:
            return [_thread(thread) for thread in json.loads(result.stdout)]
    raise OSError("py-spy: " + result.stderr.decode(errors="replace").strip().partition("\n")[0])


def _thread(thread: dict[str, Any]) -> dict[str, object]:
    """Names and lines only. Of native frames, those inside the innermost Python frame."""
    frames = thread["frames"]
    native = takewhile(lambda frame: frame["module"], frames)
    return {
        "name": thread["thread_name"] or "",
        "native": [f"{Path(frame['module']).name} {frame['name'][:100]}" for frame in native],
        "frames": [[f["filename"], f["line"], f["name"]] for f in frames if not f["module"]],
    }


def save_nccl_status(job: Sequence[Process], directory: Path) -> bool:
    """Ask NCCL's RAS service (2.24 and later), if this job's ranks offer it. True if it did."""
    places = [process.place for process in job]
    is_large = any((size or 0) > _RANKS_FOR_EACH_QUERY for _, size in places)
    if is_large and all((rank or 0) % _RANKS_FOR_EACH_QUERY for rank, _ in places):
        return False
    port = os.environ.get("NCCL_RAS_ADDR", _RAS_PORT).rpartition(":")[2]
    listeners = dict(_listeners(int(port))) if port.isdecimal() else {}
    # Jobs on one host share the port, and any of them may then answer.
    if not listeners or not listeners.keys() <= set(_open_files(job)):
        return False
    # A frozen rank listens too, but never answers. The next connection may reach another.
    for _ in range(_RAS_TRIES):
        with contextlib.suppress(OSError):
            answer = _ask_nccl(min(listeners.values()), int(port))
            _write(folder_of(job[0], directory) / f"ncclras-{socket.gethostname()}.txt", answer)
            return True
    return False


def _ask_nccl(address: str, port: int) -> bytes:
    with (
        socket.create_connection((address, port), _RAS_GREETING_SECONDS) as connection,
        connection.makefile("rb") as reply,
    ):
        # An older NCCL declines the first line, and answers in text.
        connection.sendall(b"set format json\nverbose status\n")
        reply.readline()
        connection.settimeout(_PATIENCE_SECONDS)
        return reply.read()


def _listeners(port: int) -> Iterator[tuple[str, str]]:
    """The sockets that listen on this port, as /proc/PID/fd names them, and their addresses."""
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                address, _, own_port = row[1].partition(":")
                if row[3] == "0A" and int(own_port, 16) == port:
                    words = (struct.pack("=I", int(w, 16)) for w in re.findall(".{8}", address))
                    yield f"socket:[{row[9]}]", socket.inet_ntop(family, b"".join(words))


def _open_files(job: Sequence[Process]) -> Iterator[str]:
    for process in job:
        for link in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                yield os.readlink(link)
