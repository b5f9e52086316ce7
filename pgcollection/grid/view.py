"""The facts about a plan that the commands' tables, JSON and picture show."""

import functools

from pgcollection.grid.errors import GridError
from pgcollection.grid.partition import Groups
from pgcollection.grid.plan import GridPlan, shape_in, table_of
from pgcollection.grid.ranges import format_ranks


class PlanView:
    """A plan, as seen from one rank or from none, on nodes of a known size or not."""

    def __init__(self, plan: GridPlan, rank: int | None, gpus_per_node: int | None) -> None:
        self.plan, self.rank, self.gpus_per_node = plan, rank, gpus_per_node
        self.ranks = range(plan.rank_offset, plan.rank_offset + plan.local_world_size)
        self.groups = {field: entry.groups for field, entry in table_of(plan).items()}
        #: The rank whose groups serve as examples.
        self.focus = plan.rank_offset if rank is None else rank
        if self.focus not in self.ranks:
            first, last = self.ranks[0], self.ranks[-1]
            raise GridError(f"Rank {rank} is not in this grid, whose ranks are {first} to {last}.")

    def heading(self) -> str:
        """The grid in a line or two: its ranks, then each layout with the fastest axis first."""
        shape, ranks = shape_in(self.plan), f"{len(self.ranks)} rank{'s' * (len(self.ranks) > 1)}"
        if len(self.ranks) < shape.world_size:
            ranks += f" ({self.ranks[0]}-{self.ranks[-1]} of {shape.world_size})"
        text = f"{ranks}: {shape.dense}"
        if shape.virtual_pipeline_size:
            text += f", {shape.virtual_pipeline_size} virtual stages a rank"
        if shape.expert.axes != shape.dense.axes:
            text += f"\n{'experts':>{len(ranks)}}: {shape.expert}"
        return text

    def crossing(self, field: str) -> int:
        """How many groups of ``field`` span more than one node."""
        if self.gpus_per_node is None or self.groups[field].size == 1:
            return 0
        return _crossing(self.groups[field].canonical(), self.gpus_per_node)

    def warnings(self) -> list[str]:
        """Tensor parallelism communicates in every layer, so it belongs inside a node."""
        kinds = {"tp": "tensor-parallel"}
        if self.groups["ep"].size > 1 or self.groups["expt_tp"] != self.groups["tp"]:
            kinds["expt_tp"] = "expert tensor-parallel"
        return [
            f"{self.crossing(field)} of {len(self.groups[field])} {kind} groups ({field}) cross "
            "nodes, so every layer will wait for the network. Choose a size that divides "
            f"{self.gpus_per_node}, and keep 'tp' first in the order."
            for field, kind in kinds.items()
            if self.crossing(field)
        ]


@functools.lru_cache(maxsize=64)
def _crossing(groups: Groups, node_size: int) -> int:
    return sum(ranks[0] // node_size != ranks[-1] // node_size for ranks in groups)


def abridged(numbers: list[int]) -> str:
    """Ascending numbers in a few characters: ``0-7``, ``0, 8, ..., 120``, ``0-1, 4-5``."""
    words = format_ranks(numbers, limit=len(numbers)).split(", ")
    return ", ".join(words if len(words) <= 4 else [*words[:3], "...", words[-1]])
