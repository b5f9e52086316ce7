"""Find the ranks among this host's processes, through Linux's /proc."""

import contextlib
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# A rank's number and its job's size: from torchrun or a Ray trainer, from mpirun, from srun.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_VARIABLES = ("LOCAL_RANK", "MASTER_PORT", *itertools.chain(*_RANK_AND_SIZE))
_C_LIBRARY = re.compile(r"/(libc\.so|libc-2|ld-musl)[^/]*$")


@dataclass(frozen=True)
class Process:
    pid: int
    variables: dict[str, int]

    @property
    def place(self) -> tuple[int | None, int | None]:
        """Its rank and its job's size, as far as its environment gives them."""
        for rank, size in _RANK_AND_SIZE:
            if rank in self.variables:
                return self.variables[rank], self.variables.get(size)
        return None, None


def status(pid: int) -> dict[str, list[str]]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def torch_processes() -> Iterator[int]:
    """Those that have loaded torch, of the processes that this user may look at."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b"/libtorch_cpu.so" in (folder / "maps").read_bytes():
                yield int(folder.name)


def ranks_among(processes: Iterable[Process]) -> list[Process]:
    """Without launchers, and without helpers such as data loaders, which inherit a rank."""
    ranks = {process.pid: process for process in processes if process.place[0] is not None}
    if any("RANK" in process.variables for process in ranks.values()):
        # srun and mpirun then only started the launchers, or Ray.
        ranks = {pid: process for pid, process in ranks.items() if "RANK" in process.variables}
    others = set()
    for pid, process in ranks.items():
        if parent := next((ranks[each] for each in _ancestors(pid) if each in ranks), None):
            others.add(pid if parent.variables == process.variables else parent.pid)
    return [process for pid, process in ranks.items() if pid not in others]


def _ancestors(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        while pid := int(status(pid)["PPid"][0]):
            yield pid


def missing_permission(pid: int) -> str:
    """Why the kernel refuses to let us read a process, and what would allow it."""
    if (owner := int(status(pid)["Uid"][0])) != os.geteuid():
        return f"it belongs to user {owner}. Run this as that user, or with CAP_SYS_PTRACE"
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and (scope := yama.read_text().strip()) != "0":
        return (
            f"kernel.yama.ptrace_scope is {scope}. Set it to 0, or run this with CAP_SYS_PTRACE "
            "(sudo; for a container, --cap-add SYS_PTRACE)"
        )
    return "this needs CAP_SYS_PTRACE (sudo; for a container, --cap-add SYS_PTRACE)"


def read_process(pid: int) -> Process:
    """Read the rank's variables from the process's memory.

    /proc/PID/environ has only what a process was started with, and Ray's actors set theirs later.

    Raises:
        OSError: The process has ended, or we may not read it.
    """
    variables: dict[str, int] = {}
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        memory = file.fileno()
        table = _pointer(memory, address) if (address := _address_of_environ(pid)) else 0
        while table and (entry := _pointer(memory, table)):
            variables |= _rank_variable(memory, entry)
            table += 8
    return Process(pid, variables)


def _pointer(memory: int, address: int) -> int:
    return int.from_bytes(os.pread(memory, 8, address), "little")


def _rank_variable(memory: int, address: int) -> dict[str, int]:
    """Byte by byte, so that no other variable's value is read."""
    text = ""
    while any(name.startswith(text) for name in _VARIABLES):
        text += os.pread(memory, 1, address + len(text)).decode("latin-1") or "\0"
    if text[:-1] not in _VARIABLES or text[-1] != "=":
        return {}
    digits = ""
    while (byte := os.pread(memory, 1, address + len(text) + len(digits))).isdigit():
        digits += byte.decode()
    return {text[:-1]: int(digits)} if byte == b"\0" and 0 < len(digits) < 10 else {}


def _address_of_environ(pid: int) -> int:
    """A program that uses C's `environ` has its own copy, which the C library then uses too."""
    starts: dict[str, int] = {}
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        starts.setdefault(line.split(maxsplit=5)[-1], int(line.partition("-")[0], 16))
    files = {f"/proc/{pid}/exe": starts.get(os.readlink(f"/proc/{pid}/exe"), 0)}
    files |= {
        f"/proc/{pid}/root{path}": at for path, at in starts.items() if _C_LIBRARY.search(path)
    }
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
