"""What every analysis needs: a search of a graph, and a memo."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

_Item = TypeVar("_Item")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def each_once(pending: list[_Item]) -> Iterator[_Item]:
    """The items of a list without repeats. A loop that adds to the list searches breadth first."""
    seen = set()
    for item in pending:
        if item not in seen:
            seen.add(item)
            yield item


def memoized(function: _Function) -> _Function:
    """As ``functools.cache``, but the answers are kept on the first argument, and go with it."""

    @functools.wraps(function)
    def remembering(owner: object, *arguments: object) -> object:
        answers, key = vars(owner).setdefault("_answers", {}), (function, arguments)
        if key not in answers:
            answers[key] = function(owner, *arguments)
        return answers[key]

    return cast(_Function, remembering)
