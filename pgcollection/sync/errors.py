"""What a weight sync raises."""

from collections.abc import Iterable

_MOST_LINES = 20


class LayoutError(ValueError):
    """The source and the target do not fit. Every rank raises it, before anything is written."""


class SyncError(RuntimeError):
    """A transfer that had begun did not finish, so its target may be partly written."""


def listing(headline: str, lines: Iterable[str]) -> str:
    """A headline and the first few distinct lines: one fault may concern thousands of tensors."""
    distinct = list(dict.fromkeys(lines))
    shown = distinct[:_MOST_LINES]
    if len(distinct) > len(shown):
        shown.append(f"and {len(distinct) - len(shown)} more")
    return "\n  ".join([headline, *shown])
