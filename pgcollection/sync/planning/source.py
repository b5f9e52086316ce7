"""The source as one model: its ranks' layouts, all of its weights, and their names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.families import choose_table
from pgcollection.sync.family import Family, as_family
from pgcollection.sync.layout.inventory import Inventory, Ranks
from pgcollection.sync.layout.megatron import megatron_layout
from pgcollection.sync.layout.naming import Naming
from pgcollection.sync.layout.pieces import Contents, Layout, Roles, Weight, tensor_of
from pgcollection.sync.layout.vocabulary import tie

#: Each distinct layout of a source or a target, with the ranks that have it.
Layouts = list[tuple[Layout, Ranks]]
_STACKS = ("embedding", "decoder", "mtp")


class Source:
    """A tensor that cannot be placed is left out, and noted in its layout's problems.

    ``converted`` says whether a converter's results count. Another Megatron model wants none.
    """

    def __init__(
        self,
        inventories: Mapping[int, Inventory],
        config: HuggingFaceConfig,
        family: Family | str | None,
        roles: Roles = Roles(),  # noqa: B008 (it is immutable)
        converted: bool = True,
    ) -> None:
        self.config, self.family, self.roles = config, family, roles
        self.layouts: Layouts = [
            (megatron_layout(own, as_family(family).layouts, converted=converted), ranks)
            for own, ranks in distinct(inventories)
        ]
        self.tied = all(layout.tied for layout, _ in self.layouts)
        found: dict[str, Weight] = {}
        for layout, _ in self.layouts:
            if self.tied:
                tie(layout)
            found |= layout.weights
        #: Layer by layer.
        self.weights = {name: found[name] for name in sorted(found, key=_depth)}

    @cached_property
    def naming(self) -> Naming:
        """Raises LayoutError if no family fits."""
        first, config = self.layouts[0][0].inventory, self.config
        assert first.architecture is not None
        table = choose_table(config.model_type, config.text_model_type, self.family, first.prefix)
        # Only a family with Mamba layers, or a converter, counts layers as a HybridModel does.
        has_mamba = any(".mixer." in row.weights[0] for row in table.values())
        if first.architecture.hybrid == "unpaired" and not (has_mamba or first.converted):
            raise LayoutError(
                "Each layer of this family has attention and an MLP, but they do not alternate in "
                "the HybridModel's pattern. Pass the model's config=, or Family(convert=...)."
            )
        return Naming(table, self._converted(), self.weights, first.architecture, self.roles)

    def absent_ranks(self) -> Iterator[str]:
        """A callable takes whatever it is given, so the source must show that it is complete."""
        places = {(layout.inventory.pp, layout.inventory.ep) for layout, _ in self.layouts}
        nobody = f"no rank gives the {self.roles.source}'s"
        for pp, ep in sorted(places):
            next_stage = pp._replace(rank=(pp.rank + 1) % pp.size)
            next_experts = ep._replace(rank=(ep.rank + 1) % ep.size)
            if (next_stage, ep) not in places:
                where = f" at expert-parallel rank {ep.rank}" if ep.size > 1 else ""
                yield f"{nobody} pipeline stage {next_stage.rank} of {pp.size}{where}"
            if (pp, next_experts) not in places:
                yield f"{nobody} expert-parallel rank {next_experts.rank} of {ep.size}"

    def _converted(self) -> dict[str, Contents]:
        """What the converter gave on all ranks, each of which traced it on its own tensors."""
        converted: dict[str, Contents] = {}
        problems = []
        if len({layout.inventory.converted is None for layout, _ in self.layouts}) > 1:
            problems.append(f"only some of the {self.roles.source}'s ranks have a converter")
        for layout, _ in self.layouts:
            for name, contents in layout.converted:
                if converted.setdefault(name, contents) != contents:
                    both = {tensor_of(own.weights[0]) for own in (converted[name], contents)}
                    problems.append(f"{name}: convert makes two, of {' and '.join(sorted(both))}")
        refuse(problems)
        return converted


def distinct(inventories: Mapping[int, Inventory]) -> list[tuple[Inventory, Ranks]]:
    # Replicas are given one object, and hashing thousands of tensors for each would be slow.
    replicas = defaultdict(list)
    for rank in sorted(inventories):
        replicas[id(inventories[rank])].append(rank)
    return [(inventories[ranks[0]], tuple(ranks)) for ranks in replicas.values()]


def refuse(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise LayoutError(listing("These tensors do not fit; nothing was written:", lines))


def problems_of(role: str, layouts: Layouts) -> Iterator[str]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for layout, replicas in layouts:
        for problem in layout.problems:
            ranks[problem] += replicas
    for problem, where in ranks.items():
        yield f"{problem} ({role}, {name_ranks(where)})"


def _depth(weight: str) -> tuple[int, list[int], bool]:
    """Sorts the embedding first, then the layers in order, then whatever follows them."""
    module, experts, _ = weight.partition(".experts.")
    stack, *parts = module.split(".")
    numbers = [int(part) for part in parts if part.isdigit()]
    if stack in _STACKS and (numbers or stack == "embedding"):
        return _STACKS.index(stack), numbers, bool(experts)
    return len(_STACKS), numbers, bool(experts)
