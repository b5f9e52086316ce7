"""A plan as an SVG picture: a panel for each axis, with the nodes' ranks coloured by group."""

import colorsys
from collections.abc import Iterator

from pgcollection.grid.errors import GridError
from pgcollection.grid.view import PlanView, abridged

_MOST_RANKS, _MOST_NUMBERED_RANKS, _USUAL_NODE = 16_384, 256, 8
# In pixels. The gutter holds the rows' labels, and the least width the legend.
_MARGIN, _GUTTER, _PADDING, _GAP, _LINE, _LEAST_WIDTH = 20, 84, 4, 6, 22, 660
_HEADING, _FAINT = 'font-size="15" font-weight="bold"', 'fill="#59636e"'
_TITLES = {
    "tp": "tensor parallel",
    "gtp_remat": "weight shards (GTP)",
    "cp": "context parallel",
    "dp": "data parallel",
    "pp": "pipeline parallel",
    "expt_tp": "expert tensor parallel",
    "ep": "expert parallel",
    "expt_gtp_remat": "expert weight shards (GTP)",
    "expt_dp": "expert data parallel",
}


class _Floor:
    """Where the nodes of one panel go. Few ranks get large, numbered cells."""

    def __init__(self, ranks: range, node_size: int) -> None:
        self.node_size = node_size
        nodes = range(ranks[0] // node_size, ranks[-1] // node_size + 1)
        self.is_numbered = len(ranks) <= _MOST_NUMBERED_RANKS
        self.cell, cells_in_a_row = (32, 32) if self.is_numbered else (16, 64)
        per_row = max(1, cells_in_a_row // node_size)
        self.rows = [nodes[start : start + per_row] for start in range(0, len(nodes), per_row)]
        self.node_width = node_size * self.cell + 2 * _PADDING
        self.node_height = self.cell + 2 * _PADDING
        self.width = _GUTTER + len(self.rows[0]) * (self.node_width + _GAP)
        self.height = len(self.rows) * (self.node_height + _GAP)


def as_svg(view: PlanView) -> str:
    """Draw the basic groups that have more than one rank. Nodes have 8 GPUs unless stated."""
    if len(view.ranks) > _MOST_RANKS:
        raise GridError(
            f"A picture holds at most {_MOST_RANKS} ranks, but this grid has {len(view.ranks)}. "
            "Use the table, or draw fewer data-parallel replicas."
        )
    size = min(view.gpus_per_node or _USUAL_NODE, view.plan.world_size)
    view, floor = PlanView(view.plan, view.rank, size), _Floor(view.ranks, size)
    parts, y = [], 14
    for line in view.heading().splitlines():
        parts.append(_text(0, y, line.strip(), _HEADING))
        y += _LINE
    legend = f"A box is a node of {size}, a cell is a rank, a colour is a group."
    parts.append(_text(0, y, f"{legend} Outlined: the group of rank {view.focus}.", _FAINT))
    for field in _drawn_fields(view):
        parts.append(_text(0, y + 32, f"{field}: {_TITLES[field]}", _HEADING))
        parts.append(_text(0, y + 50, _caption(view, field), _FAINT))
        parts.append(f'<g id="{field}" transform="translate(0 {y + 60})">')
        parts += [*_panel(view, field, floor), "</g>"]
        y += 60 + floor.height
    width, height = max(floor.width, _LEAST_WIDTH) + 2 * _MARGIN, y + 2 * _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12">'
        '<rect width="100%" height="100%" fill="white"/>'
        f'<g transform="translate({_MARGIN} {_MARGIN})">'
    )
    return "\n".join([opening, *parts, "</g></svg>"])


def _drawn_fields(view: PlanView) -> list[str]:
    """An expert group is left out where it is merely its dense namesake."""
    copies = [f"expt_{f}" for f in ("tp", "dp") if view.groups[f"expt_{f}"] == view.groups[f]]
    return [f for f in _TITLES if view.groups[f].size > 1 and f not in copies] or ["dp"]


def _caption(view: PlanView, field: str) -> str:
    groups, crossing = view.groups[field], view.crossing(field)
    how_many = {0: "none", len(groups): "all"}.get(crossing, crossing)
    count = f"{len(groups)} group{'s' * (len(groups) > 1)}"
    outlined = abridged(groups.ranks(view.focus) or [])
    return f"{count} of {groups.size}, {how_many} crossing nodes. Outlined: {outlined}"


def _panel(view: PlanView, field: str, floor: _Floor) -> Iterator[str]:
    for row, nodes in enumerate(floor.rows):
        y = row * (floor.node_height + _GAP)
        yield _text(0, y + floor.node_height // 2 + 4, f"rank {nodes[0] * floor.node_size}", _FAINT)
        for column, node in enumerate(nodes):
            x = _GUTTER + column * (floor.node_width + _GAP)
            yield (
                f'<rect x="{x}" y="{y}" width="{floor.node_width}" height="{floor.node_height}" '
                'rx="4" fill="#f6f8fa" stroke="#9aa4af"/>'
            )
            for slot in range(floor.node_size):
                left, rank = x + _PADDING + slot * floor.cell, node * floor.node_size + slot
                yield from _cell(view, field, floor, rank, left + 1, y + _PADDING + 1)


def _cell(view: PlanView, field: str, floor: _Floor, rank: int, x: int, y: int) -> Iterator[str]:
    index, side = view.groups[field].index_of(rank), floor.cell - 2
    if index is None:  # The grid begins or ends within this node.
        return
    is_outlined = index == view.groups[field].index_of(view.focus)
    outline = ' stroke="black" stroke-width="2"' if is_outlined else ""
    yield (
        f'<rect x="{x}" y="{y}" width="{side}" height="{side}" rx="2" fill="{_colour(index)}"'
        f"{outline}><title>rank {rank}, node {rank // floor.node_size}, {field} group {index}"
        "</title></rect>"
    )
    if floor.is_numbered:
        yield _text(x + side // 2, y + side // 2 + 4, str(rank), 'text-anchor="middle"')


def _colour(index: int) -> str:
    """Steps of the golden angle keep neighbours apart in hue; they differ in lightness as well."""
    hue = (0.58 + index * 0.381966) % 1
    red, green, blue = colorsys.hls_to_rgb(hue, (0.72, 0.82, 0.62)[index % 3], 0.72)
    return f"#{round(red * 255):02x}{round(green * 255):02x}{round(blue * 255):02x}"


def _text(x: int, y: int, words: str, style: str) -> str:
    ascii_words = words.replace("×", "&#215;")  # So that no terminal's encoding can spoil it.
    return f'<text x="{x}" y="{y}" {style}>{ascii_words}</text>'
