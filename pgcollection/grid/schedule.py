"""The calls that building a plan takes, and the place of each among all the job's calls.

torch names a group by the number of ``new_group`` calls before it. Knowing that number for any
group in constant time is what lets a rank make its own groups and pass over the others.
"""

import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterable, Iterator

from pgcollection.grid.options import Options, Settings
from pgcollection.grid.partition import Groups, Stages
from pgcollection.grid.plan import GridPlan, shape_in, table_of
from pgcollection.grid.shape import Shape
from pgcollection.grid.table import FIELDS, Entry, gloo_description


@dataclasses.dataclass(frozen=True)
class Step:
    """One field's groups, and how to make them."""

    name: str
    groups: Groups
    description: str
    backend: str | None = None
    settings: Settings | None = None
    lane: str | None = None
    same_as: str | None = None  #: make nothing: the members take their group of this earlier step
    sharp: bool = False
    connect: bool = False  #: start its communicator at once, even with no device bound
    lazy: bool = False  #: start no communicator, even with a device bound
    first_call: int = 0
    parent_stride: int = 1
    piece_stride: int = 0

    def call_number(self, index: int) -> int:
        parent, piece = divmod(index, self.groups.per_parent)
        return self.first_call + parent * self.parent_stride + piece * self.piece_stride


def schedule(plan: GridPlan, options: Options, fields: Container[str] = FIELDS) -> list[Step]:
    """The steps that make ``plan``'s groups, for a collection that has these ``fields``.

    Unless they share communicators, they are numbered as megatron-core 0.21 would make them.
    """
    steps: list[Step] = []
    present = [e for e in table_of(plan).values() if not e.row.optional or e.row.field in fields]
    for _, loop in itertools.groupby(present, lambda entry: entry.row.loop or entry.row.field):
        turns = [list(_steps(entry, shape_in(plan), options)) for entry in loop]
        steps += _numbered(turns, count_calls(steps))
    return _shared(steps) if options.share else steps


def count_calls(steps: Iterable[Step]) -> int:
    return sum(len(step.groups) for step in steps if not step.same_as)


def communicator_count(plan: GridPlan, rank: int, *, share: bool) -> int:
    """The NCCL communicators that building gives ``rank`` on 0.21, with a device bound."""
    steps = schedule(plan, Options(gloo=False, share=share))
    started = [step.groups for step in steps if not step.same_as and not step.lazy]
    return sum(groups.index_of(rank) is not None for groups in started)


def _steps(entry: Entry, shape: Shape, options: Options) -> Iterator[Step]:
    """A field's step, and that of its Gloo mirror."""
    row, name, groups, same_as = entry.row, entry.name, entry.groups, entry.same_as
    backend = options.pipeline_backend if row.field == "pp" else None
    settings = None if backend == "ucc" else options.nccl.get(row.config)
    sharp = row.field == options.sharp_field
    # Ranks pick their runtime CP group independently, so each must be ready beforehand.
    connect = sharp or entry.description.startswith("DYNAMIC_")
    step = Step(name, groups, entry.description, backend, settings, row.lane, same_as)
    yield dataclasses.replace(step, sharp=sharp, connect=connect)
    # Megatron's optimizer uses no mirrors under GTP, and stock makes none.
    has_expert_gtp = "expt" in name and shape.expert.size("gtp_remat") > 1
    if row.gloo and options.gloo and shape.dense.size("seq gtp_remat") == 1 and not has_expert_gtp:
        description, same_as = gloo_description(entry.description), same_as and f"{same_as}_gloo"
        yield Step(f"{name}_gloo", groups, description, "gloo", lane="gloo", same_as=same_as)


def _numbered(turns: list[list[Step]], first: int) -> Iterator[Step]:
    """Number one loop: for each parent, each turn's pieces, each piece followed by its mirror."""
    width = sum(step.groups.per_parent for turn in turns for step in turn if not step.same_as)
    for turn in turns:
        for place, step in enumerate(turn):
            yield dataclasses.replace(
                step, first_call=first + place, parent_stride=width, piece_stride=len(turn)
            )
        if not turn[0].same_as:
            first += turn[0].groups.per_parent * len(turn)


def _shared(unshared: list[Step]) -> list[Step]:
    """Let the steps with the same ranks, options and lane make one group."""
    steps: list[Step] = []
    providers: dict[Hashable, str] = {}
    for step in unshared:
        wanted = step.groups.canonical()
        if isinstance(step.groups, Stages) and step.groups.size == 1:
            wanted = step.groups.pipelines.singletons()
        if provider := step.same_as or providers.get(_sharing_key(step, wanted)):
            steps.append(dataclasses.replace(step, same_as=provider))
        else:
            providers[_sharing_key(step, step.groups.canonical())] = step.name
            steps += _numbered([[_slim(step)]], count_calls(steps))
    return steps


def _sharing_key(step: Step, groups: Groups) -> Hashable:
    # Nothing travels in a one-rank group, so there is no traffic to keep apart.
    lane = "one rank" if groups.size == 1 else step.lane or step.name
    return lane, groups, step.backend, step.settings, step.sharp


def _slim(step: Step) -> Step:
    """NCCL gives a one-rank communicator hundreds of MiB for channels that it never uses."""
    if step.groups.size > 1 or step.backend not in (None, "nccl"):
        return step
    settings = dict(step.settings or ())
    if "min_ctas" not in settings and "max_ctas" not in settings:
        settings |= {"min_ctas": 1, "max_ctas": 1}
    limited = tuple(sorted(settings.items()))
    return dataclasses.replace(step, settings=limited, lazy=True, connect=False)
