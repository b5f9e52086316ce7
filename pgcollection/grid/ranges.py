"""Sets of ranks as text."""

from collections.abc import Iterable


def format_ranks(ranks: Iterable[int], limit: int = 16) -> str:
    """Ranks as at most ``limit`` ranges: ``[8, 0, 1, 2, 3]`` gives ``"0-3, 8"``."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(
        str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit]
    )
    hidden = sum(last - first + 1 for first, last in runs[limit:])
    return f"{text} and {hidden} more" if hidden else text


def name_ranks(ranks: Iterable[int]) -> str:
    """``"rank 3"`` or ``"ranks 0-3, 8"``."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranks(distinct)}"
