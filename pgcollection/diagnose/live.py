"""Ask a job while it hangs: find its ranks through Linux's /proc, and save where they stand.

`sources/stacks.py` has the format.
"""

import itertools
import json
import mmap
import os
import re
import socket
import struct
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pgcollection.diagnose.sources.stacks import MAGIC, VERSION

# A rank's number and its job's size: from torchrun or a Ray trainer, from mpirun, from srun.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_VARIABLES = ("LOCAL_RANK", "MASTER_PORT", *itertools.chain(*_RANK_AND_SIZE))
_ASSIGNMENT = re.compile(f"({'|'.join(_VARIABLES)})=([0-9]{{0,9}})")
_C_LIBRARY = re.compile(r"/(libc\.so|libc-2|ld-musl)[^/]*$")
_PATIENCE_SECONDS = 60  # py-spy reads the symbols of torch's libraries; NCCL waits for dead ranks.
_RAS_PORT, _RAS_TRIES, _GREETING_SECONDS = "28028", 3, 3
_RANKS_FOR_EACH_QUERY = 256  # The answer covers the whole job, so in a large one few hosts ask.
_GRID_FLAG = re.compile(r"\0--((?:tensor|pipeline|context|expert)[\w-]*parallel.size)[\0=](\d+)\b")


class Process(NamedTuple):
    pid: int
    variables: dict[str, int]
    job: str  # A host may run several, as an actor beside a critic.
    rank: int | None = None
    world_size: int | None = None


def status(pid: int) -> dict[str, list[str]]:
    text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return {name: value.split() for name, value in re.findall(r"(?m)^(\w+):(.*)", text)}


def torch_processes() -> Iterator[int]:
    """Those that have loaded torch, of the processes that this user may look at."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"/libtorch_cpu.so" in (folder / "maps").read_bytes():
                yield int(folder.name)


def ranks_among(processes: Iterable[Process]) -> list[Process]:
    """Without launchers, and without helpers such as data loaders, which inherit a rank."""
    ranks = {process.pid: process for process in processes if process.rank is not None}
    if any("RANK" in process.variables for process in ranks.values()):
        # srun and mpirun then only started the launchers, or Ray.
        ranks = {pid: process for pid, process in ranks.items() if "RANK" in process.variables}
    others = set()
    for pid, process in ranks.items():
        above = pid
        with suppress(OSError):  # One on the way up has ended.
            while above := int(status(above)["PPid"][0]):
                if above in ranks:
                    others.add(pid if ranks[above].variables == process.variables else above)
                    break
    return [process for pid, process in ranks.items() if pid not in others]


def missing_permission(pid: int) -> str:
    """Why the kernel refuses to let us read a process, and what would allow it."""
    remedy = "run this with CAP_SYS_PTRACE (sudo; for a container, --cap-add SYS_PTRACE)"
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if (owner := int(status(pid)["Uid"][0])) != os.geteuid():
        return f"it belongs to user {owner}. Be that user, or {remedy}"
    if yama.exists() and (scope := yama.read_text().strip()) != "0":
        return f"kernel.yama.ptrace_scope is {scope}. Set it to 0, or {remedy}"
    return remedy


def read_process(pid: int) -> Process:
    """Read the rank's variables from the process's memory.

    /proc/PID/environ has only what a process was started with, and Ray's actors set theirs later.

    Raises:
        OSError: The process has ended, or we may not read it.
    """
    variables: dict[str, int] = {}
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        memory = file.fileno()
        address = _address_of_environ(pid)
        table = address and _pointer(memory, address)
        while table and (entry := _pointer(memory, table)):
            text, table = "", table + 8
            # Byte by byte, so that no other variable's value is read.
            while _ASSIGNMENT.fullmatch(text) or any(name.startswith(text) for name in _VARIABLES):
                text += os.pread(memory, 1, entry + len(text)).decode("latin-1") or "\0"
            found = text.endswith("\0") and _ASSIGNMENT.fullmatch(text[:-1])
            if found and found[2]:
                variables[found[1]] = int(found[2])
    job = f"job-{variables['MASTER_PORT']}" if "MASTER_PORT" in variables else "job"
    for rank, size in _RANK_AND_SIZE:
        if rank in variables:
            return Process(pid, variables, job, variables[rank], variables.get(size))
    return Process(pid, variables, job)


def _pointer(memory: int, address: int) -> int:
    return int.from_bytes(os.pread(memory, 8, address), "little")


def _address_of_environ(pid: int) -> int:
    """A program that uses C's `environ` has its own copy, which the C library then uses too."""
    starts: dict[str, int] = {}
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        starts.setdefault(line.split(maxsplit=5)[-1], int(line.partition("-")[0], 16))
    files = {f"/proc/{pid}/exe": starts.get(os.readlink(f"/proc/{pid}/exe"), 0)}
    for path in filter(_C_LIBRARY.search, starts):
        files[f"/proc/{pid}/root{path}"] = starts[path]
    for path, start in files.items():
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
            if offset := _dynamic_symbol(elf, b"__environ\0"):
                has_fixed_addresses = elf[16] == 2  # ET_EXEC
                return offset if has_fixed_addresses else start + offset
    return 0


def _dynamic_symbol(elf: mmap.mmap, name: bytes) -> int:
    """Its value in a 64-bit ELF file, or 0 if that file does not define it."""
    if elf[:5] != b"\x7fELF\x02":
        return 0
    first, count = struct.unpack_from("<40xQ12xH", elf)
    sections = [struct.unpack_from("<4xI16xQQI", elf, first + 64 * n) for n in range(count)]
    for kind, start, size, link in sections:
        if kind == 11:  # SHT_DYNSYM
            names = sections[link][1]
            for at, value in struct.iter_unpack("<I4xQ8x", elf[start : start + size]):
                if elf[names + at : names + at + len(name)] == name:
                    return int(value)
    return 0


def save_stacks(process: Process, directory: Path, py_spy: str, interval: float) -> str:
    """Take two samples. Returns what went wrong, which the file then holds in their place."""
    pid, _, job, rank, world_size = process
    host = socket.gethostname()
    fields: dict[str, object] = {"version": VERSION, "rank": rank, "world_size": world_size}
    fields |= {"job": job, "host": host, "time": time.time()}
    try:
        about = status(pid)
        # In a container, the pid that the process itself knows, and that NCCL reports, is the last.
        fields |= {"pid": int(about.get("NSpid", about["Pid"])[-1]), "state": about["State"][0]}
        # Of Megatron's command line, only what decides the grid.
        line = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
        grid: dict[str, object] = {f.replace("-", "_"): int(n) for f, n in _GRID_FLAG.findall(line)}
        if "\0--use-tp-pp-dp-mapping" in line:
            grid["order"] = "tp-cp-ep-pp-dp"
        fields["grid"], first = grid, _sample(py_spy, pid)
        time.sleep(interval)
        fields["samples"] = [first, _sample(py_spy, pid)]
    except (OSError, subprocess.TimeoutExpired) as error:
        fields["problem"] = str(error)
    who = "process" if rank is None else f"rank-{rank}"
    content = json.dumps([MAGIC, fields]).encode() + b"\n"
    _write(directory / job / f"{who}-{host}-{pid}.json", content)
    return f"cannot read process {pid}: {fields['problem']}" if "problem" in fields else ""


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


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
            break
    else:
        reason = result.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise OSError(f"py-spy: {reason}")
    threads: list[dict[str, object]] = []
    for thread in json.loads(result.stdout):
        python, native = [], []
        for frame in thread["frames"]:  # Names and lines only.
            if not frame["module"]:
                python.append([frame["filename"], frame["line"], frame["name"]])
            elif not python:  # Of native frames, those inside the innermost Python frame.
                native.append(f"{Path(frame['module']).name} {frame['name'][:100]}")
        threads.append({"name": thread["thread_name"] or "", "native": native, "frames": python})
    return threads


def save_nccl_status(job: Sequence[Process], directory: Path) -> bool:
    """Ask NCCL's RAS service (2.24 and later), if this job's ranks offer it. True if it did."""
    is_large = any((process.world_size or 0) > _RANKS_FOR_EACH_QUERY for process in job)
    if is_large and all((process.rank or 0) % _RANKS_FOR_EACH_QUERY for process in job):
        return False
    port = os.environ.get("NCCL_RAS_ADDR", _RAS_PORT).rpartition(":")[2]
    listeners = dict(_listeners(int(port))) if port.isdecimal() else {}
    own = set()
    for process in job:
        for link in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(OSError):
                own.add(os.readlink(link))
    # Jobs on one host share the port, and any of them may then answer.
    if not listeners or not listeners.keys() <= own:
        return False
    address = min(listeners.values()), int(port)
    for _ in range(_RAS_TRIES):  # A frozen rank listens too. The next try may reach another.
        with suppress(OSError), socket.create_connection(address, _GREETING_SECONDS) as ras:
            ras.sendall(b"set format json\nverbose status\n")  # An older NCCL sends text anyway.
            with ras.makefile("rb") as reply:
                reply.readline()
                ras.settimeout(_PATIENCE_SECONDS)
                _write(directory / job[0].job / f"ncclras-{socket.gethostname()}.txt", reply.read())
            return True
    return False


def _listeners(port: int) -> Iterator[tuple[str, str]]:
    """The sockets that listen on this port, as /proc/PID/fd names them, and their addresses."""
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                address, _, own_port = row[1].partition(":")
                if row[3] == "0A" and int(own_port, 16) == port:
                    words = (struct.pack("=I", int(w, 16)) for w in re.findall(".{8}", address))
                    yield f"socket:[{row[9]}]", socket.inet_ntop(family, b"".join(words))
