"""``pgcollection plan``: show the groups of a grid, with no torch."""

import json
import sys
from pathlib import Path

from tabulate import tabulate

from pgcollection.cli.grid_flags import Parser, grid_arguments, positive
from pgcollection.grid.errors import GridError
from pgcollection.grid.picture import as_svg
from pgcollection.grid.plan import plan_grid, shape_in
from pgcollection.grid.schedule import communicator_count
from pgcollection.grid.table import BASIC_FIELDS
from pgcollection.grid.view import PlanView, abridged

_JSON_VERSION = 1
_MAX_WORLD_SIZE = 1 << 20


def main(argv: list[str]) -> int:
    formats = {"table": _as_table, "json": _as_json, "svg": as_svg}
    parser = Parser("plan", "Show which ranks are in which group of a Megatron grid.")
    parser.option("--world-size", type=positive, metavar="N", help="the ranks of the job")
    parser.option("--rank", type=int, metavar="N", help="show the groups of this rank")
    parser.option("--gpus-per-node", type=positive, metavar="N", help="say what crosses nodes")
    parser.option("--output-format", choices=formats, help="default: by the suffix, or else table")
    parser.option("--output-file", type=Path, metavar="FILE", help="default: standard output")
    flags = parser.parse(argv)

    # A pasted torchrun line gives the sizes where our own flags are absent.
    per_node = _count(flags.nproc_per_node)
    world_size = flags.world_size or per_node * _count(flags.nnodes or "1")
    if not world_size:
        parser.error("--world-size is required, unless --nnodes and --nproc-per-node give it")
    if world_size > _MAX_WORLD_SIZE:
        parser.error(f"the world size {world_size} is above the limit of {_MAX_WORLD_SIZE}")
    suffix = flags.output_file.suffix[1:].lower() if flags.output_file else ""
    render = formats.get(flags.output_format or suffix, _as_table)
    try:
        plan = plan_grid(world_size, **grid_arguments(flags))
        view = PlanView(plan, flags.rank, flags.gpus_per_node or per_node or None)
        text = render(view)
        if flags.output_file:
            flags.output_file.write_text(f"{text}\n", encoding="utf-8")
    except (GridError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    if not flags.output_file:
        print(text, flush=True)
    for warning in view.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    return 0


def _count(text: str | None) -> int:
    """0 for what names no one number, such as torchrun's ``gpu`` or ``1:4``."""
    return int(text) if text and text.isdecimal() else 0


def _as_table(view: PlanView) -> str:
    """One row for each field, the basic ones first. GTP's are left out of a grid that has none."""
    fields = list(dict.fromkeys([*BASIC_FIELDS, *view.groups]))
    if view.groups["gtp_remat"].size == view.groups["expt_gtp_remat"].size == 1:
        fields = [field for field in fields if "gtp_remat" not in field]
    heading, row = view.heading(), _grid_row
    if view.rank is not None:
        heading, row = f"{heading}\n{_whereabouts(view)}", _rank_row
    rows = [row(view, field) for field in fields]
    table = tabulate(rows, "keys", disable_numparse=True, colalign=["left", "right", "right"])
    counts = _communicators(view)
    return (
        f"{heading}\n\n{table}\n\nRank {view.focus} holds {counts['unshared']} NCCL communicators, "
        f"or {counts['shared']} with share_communicators=True."
    )


def _grid_row(view: PlanView, field: str) -> dict[str, object]:
    groups = view.groups[field]
    row: dict[str, object] = {"group": field, "size": groups.size, "count": len(groups)}
    row["first group"] = abridged(groups.members(0))
    if view.gpus_per_node:
        crossing = view.crossing(field)
        answers = {0: "no", len(groups): "yes"}
        row["crosses nodes"] = answers.get(crossing, f"{crossing} of {len(groups)}")
    return row


def _rank_row(view: PlanView, field: str) -> dict[str, object]:
    ranks = view.groups[field].ranks(view.focus)
    if ranks is None:
        return {"group": field, "ranks": "not a member"}
    row = {"group": field, "size": len(ranks), "place": ranks.index(view.focus)}
    row["ranks"] = abridged(ranks)
    if view.gpus_per_node:
        row["nodes"] = abridged(sorted({rank // view.gpus_per_node for rank in ranks}))
    return row


def _whereabouts(view: PlanView) -> str:
    places = []
    for axis in ("tp", "gtp_remat", "cp", "dp", "pp", "ep"):
        if len(ranks := view.groups[axis].ranks(view.focus) or []) > 1:
            places.append(f"{axis} {ranks.index(view.focus)}")
    if view.gpus_per_node:
        places.append(f"on node {view.focus // view.gpus_per_node}")
    return f"Rank {view.focus}: {', '.join(places) or 'alone'}"


def _communicators(view: PlanView) -> dict[str, int]:
    return {
        "rank": view.focus,
        "unshared": communicator_count(view.plan, view.focus, share=False),
        "shared": communicator_count(view.plan, view.focus, share=True),
    }


def _as_json(view: PlanView) -> str:
    """Everything, unabridged: every group of every field, or those that hold the chosen rank."""
    shape, fields = shape_in(view.plan), {}
    for field in dict.fromkeys([*BASIC_FIELDS, *view.groups]):
        groups = view.groups[field]
        shown = groups if view.rank is None else filter(None, [groups.ranks(view.rank)])
        fields[field] = {
            "size": groups.size,
            "count": len(groups),
            "crossing_nodes": view.gpus_per_node and view.crossing(field),
            "groups": list(shown),
        }
    document = {
        "version": _JSON_VERSION,
        "world_size": view.plan.world_size,
        "rank_offset": view.plan.rank_offset,
        "local_world_size": view.plan.local_world_size,
        "dense_axes": dict(shape.dense.axes),
        "expert_axes": dict(shape.expert.axes),
        "virtual_pipeline_size": shape.virtual_pipeline_size,
        "rank": view.rank,
        "gpus_per_node": view.gpus_per_node,
        "communicators": _communicators(view),
        "warnings": view.warnings(),
        "fields": fields,
    }
    return json.dumps(document)
