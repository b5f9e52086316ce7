"""The flags that describe a grid: short ones, and Megatron-LM's own for a pasted command line."""

import argparse
import difflib
import re
from collections.abc import Sequence
from typing import Any

from pgcollection.grid.arguments import integer, require_divisor
from pgcollection.grid.errors import GridError

_SIZE: dict[str, Any] = {"type": int, "metavar": "N"}
_SWITCH: dict[str, Any] = {"action": "store_true"}

# Each row gives the planner's argument that its first flag spells.
_PLANNER_FLAGS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("--tensor-model-parallel-size --tp", _SIZE),
    ("--pipeline-model-parallel-size --pp", _SIZE),
    ("--virtual-pipeline-model-parallel-size --num-virtual-stages-per-pipeline-rank --vpp", _SIZE),
    ("--context-parallel-size --cp", _SIZE),
    ("--hierarchical-context-parallel-sizes", _SIZE | {"nargs": "+"}),
    ("--hybrid-context-parallel", _SWITCH),
    ("--dynamic-context-parallel", _SWITCH),
    ("--min-dynamic-context-parallel-size", _SIZE),
    ("--expert-model-parallel-size --ep", _SIZE),
    ("--expert-tensor-parallel-size --etp", _SIZE),
    ("--gtp-remat-size", _SIZE),
    ("--expert-gtp-remat-size", _SIZE),
    ("--num-distributed-optimizer-instances", _SIZE),
    ("--expert-num-distributed-optimizer-instances", _SIZE),
    ("--order", {"help": "the axes, fastest first (default: tp-cp-ep-dp-pp)"}),
    ("--rank-offset", _SIZE),
    ("--local-world-size", _SIZE),
    ("--create-all-gather-group", _SWITCH),
    ("--create-separate-param-all-gather-groups", _SWITCH),
    ("--pipeline-model-parallel-comm-backend", {"choices": ["nccl", "ucc"]}),
    ("--nccl-communicator-config-path", {"metavar": "YAML"}),
    ("--high-priority-stream-groups", {"nargs": "*", "metavar": "GROUP"}),
    ("--use-sharp", _SWITCH),
    ("--sharp-enabled-group", {"choices": ["dp", "dp_replica"]}),
)
# Flags from which Megatron-LM derives those arguments.
_DERIVING_FLAGS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("--use-tp-pp-dp-mapping", _SWITCH),
    ("--disable-gloo-process-groups", _SWITCH),
    ("--num-layers-per-virtual-pipeline-stage", _SIZE),
    ("--tensor-parallel-num-weight-shards", _SIZE),
    ("--tensor-parallel-num-sequence-shards", _SIZE),
    ("--expert-tensor-parallel-num-weight-shards", _SIZE),
)
# Flags of the model and of torchrun that those derivations, or `plan`, look at.
_CONTEXT_FLAGS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("--num-layers --decoder-num-layers", _SIZE),
    ("--account-for-embedding-in-pipeline-split", _SWITCH),
    ("--account-for-loss-in-pipeline-split", _SWITCH),
    ("--sequence-parallel", _SWITCH),
    ("--nnodes", {}),
    ("--nproc-per-node", {}),
)

# Megatron-LM's training flags that resemble one of ours.
_LOOKALIKES = frozenset({"--pipeline-model-parallel-layout"})
_AXIS_WORDS = ("tp", "pp", "vpp", "cp", "ctx", "ep", "etp", "moe")
_SHORT_FORM = re.compile(r"--(tp|pp|vpp?|cp|ep|etp)-?(size|degree|\d+)?")
_MODULE_FLAG = re.compile(
    r"--(mimo-)?(encoder|llm|vision|language|audio)-(tp|pp|cp|dp|ep|expt-tp|expt-dp|offset)(=|$)"
)
_DATA_PARALLEL = re.compile(r"--(dp|data-parallel)(-size|-degree)?")


class Parser(argparse.ArgumentParser):
    """Takes a command's own flags and the grid's, and passes over those of training."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            prog=f"pgcollection {command}",
            usage="%(prog)s [options] [grid flags, or a whole Megatron command line]",
            description=description,
            allow_abbrev=False,
        )
        self._checked: list[str] = []
        grid = self.add_argument_group("grid flags", "Underscores may stand for hyphens.")
        for flags, options in (*_PLANNER_FLAGS, *_DERIVING_FLAGS):
            self._checked += grid.add_argument(*flags.split(), **options).option_strings
        for flags, options in _CONTEXT_FLAGS:
            self.add_argument(*flags.split(), **options, help=argparse.SUPPRESS)

    def option(self, flag: str, **options: Any) -> None:
        """Add one of the command's own flags."""
        self._checked += self.add_argument(flag, **options).option_strings

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Exit with a message where passing over a word could plan another grid than was meant."""
        flags, others = self.parse_known_args([_hyphenated(word) for word in argv if word != "--"])
        for word in others:
            if complaint := _complaint(word, self._checked):
                self.error(complaint)
        if modules := [word.partition("=")[0] for word in others if _MODULE_FLAG.match(word)]:
            self.error(
                f"{', '.join(modules)} give each module of a multimodal job a grid of its own. "
                "Plan one at a time, with --tp, --pp, --rank-offset and --local-world-size."
            )
        return flags


def _hyphenated(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _complaint(word: str, known: list[str]) -> str | None:
    pieces = [_hyphenated(piece).partition("=")[0] for piece in word.split()]
    if hidden := [piece for piece in pieces if piece in known]:
        return f"{hidden[0]} stands inside the single word {word[:60]!r}. Remove the quotes."
    key, equals, value = word.partition("=")
    setting = "--" + key.lstrip("+").rpartition(".")[2].replace("_", "-")
    if equals and not key.startswith("-") and "-parallel-" in setting and setting in known:
        return f"{word[:80]} is a Hydra override, which is not read. Write {setting} {value}."
    # Any dashes count: a page or a chat may have turned two into one long one.
    dashed = re.fullmatch(r"[-\u2010-\u2015]+(.{2,80})", word.partition("=")[0])
    flag = f"--{dashed[1].lower().replace('_', '-')}" if dashed else ""
    if flag == "--yaml-cfg":
        return "--yaml-cfg is not read. Give the parallel sizes from that file as flags."
    if _DATA_PARALLEL.fullmatch(flag):
        return f"there is no {word}: the data-parallel size is what the other sizes leave over."
    meant = _near_miss(flag, known) if flag else None
    return meant and f"unknown flag {word.partition('=')[0]}. Did you mean {meant}?"


def _near_miss(flag: str, known: list[str]) -> str | None:
    if short := _SHORT_FORM.fullmatch(flag):
        return "--vpp" if short[1] == "vp" else f"--{short[1]}"
    stems = [name.removeprefix("--") for name in known]
    stem = flag.removeprefix("--")
    # A prefix such as --rl-inference- makes it the flag of another model.
    if flag in _LOOKALIKES or any(stem.endswith(f"-{name}") for name in stems):
        return None
    nearest = difflib.get_close_matches(stem, stems, n=1, cutoff=0.8)
    if nearest:  # Unless it starts with a word that is not ours, as in vllm-tensor-parallel-size.
        first = stem.partition("-")[0]
        ours = [*nearest[0].split("-"), nearest[0][: len(first)], *_AXIS_WORDS]
        return f"--{nearest[0]}" if difflib.get_close_matches(first, ours, cutoff=0.65) else None
    for name in stems:
        if sorted(name) == sorted(stem) or ("-" in stem and name.startswith(stem)):
            return f"--{name}"
    return None


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def grid_arguments(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments that Megatron-LM would give ``initialize_model_parallel``, defaults apart."""
    names = (row.split()[0].removeprefix("--").replace("-", "_") for row, _ in _PLANNER_FLAGS)
    values = {name: getattr(flags, name) for name in names}
    arguments = {name: v for name, v in values.items() if v is not None and v is not False}
    if flags.use_tp_pp_dp_mapping:
        _derive(arguments, "order", "tp-cp-ep-pp-dp", "--use-tp-pp-dp-mapping")
    if flags.disable_gloo_process_groups:
        arguments["create_gloo_process_groups"] = False
    _derive_virtual_stages(flags, arguments)
    _derive_gtp(flags, arguments)
    return arguments


def _derive(arguments: dict[str, Any], name: str, value: object, flag: str) -> None:
    if arguments.setdefault(name, value) != value:
        raise GridError(f"{flag} means {name}={value}, but {arguments[name]} is given. Drop one.")


def _quotient(whole: str, total: int, part: str, size: int) -> int:
    require_divisor(part, integer(part, size), whole, integer(whole, total))
    return total // size


def _derive_virtual_stages(flags: argparse.Namespace, arguments: dict[str, Any]) -> None:
    name, flag = "virtual_pipeline_model_parallel_size", "--num-layers-per-virtual-pipeline-stage"
    if flags.num_layers_per_virtual_pipeline_stage is not None and flags.num_layers is not None:
        layers = flags.num_layers + flags.account_for_embedding_in_pipeline_split
        layers += flags.account_for_loss_in_pipeline_split
        pp = arguments.get("pipeline_model_parallel_size", 1)
        per_rank = _quotient("the layers", layers, "pipeline_model_parallel_size", pp)
        per_stage = flags.num_layers_per_virtual_pipeline_stage
        _derive(arguments, name, _quotient("a rank's layers", per_rank, flag, per_stage), flag)
    if arguments.get(name) == 1:
        del arguments[name]


def _derive_gtp(flags: argparse.Namespace, arguments: dict[str, Any]) -> None:
    """Megatron-LM's flags count the shards over TP and GTP together."""
    tp = "tensor_model_parallel_size", arguments.get("tensor_model_parallel_size", 1)
    expert_tp = "expert_tensor_parallel_size", arguments.get("expert_tensor_parallel_size", tp[1])
    sp = tp if flags.sequence_parallel else ("the sequence-parallel size", 1)
    for flag, name, divisor in (
        ("--tensor-parallel-num-weight-shards", "gtp_remat_size", tp),
        ("--expert-tensor-parallel-num-weight-shards", "expert_gtp_remat_size", expert_tp),
        ("--tensor-parallel-num-sequence-shards", "gtp_remat_num_sequence_shards", sp),
    ):
        shards = getattr(flags, flag.removeprefix("--").replace("-", "_"))
        if shards is not None and (size := _quotient(flag, shards, *divisor)) > 1:
            _derive(arguments, name, size, flag)
    if sequence_shards := arguments.get("gtp_remat_num_sequence_shards"):
        cp = arguments.get("context_parallel_size", 1)
        arguments["context_parallel_size"] = cp * sequence_shards
