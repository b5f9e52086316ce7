"""What every analysis needs: a search of a graph, and a memo."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

_Item = TypeVar("_Item")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def reachable(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """The starts and all that steps lead to from them, each once, nearest first."""
    queue, seen = deque(starts), set()
    while queue:
        item = queue.popleft()
        if item not in seen:
            seen.add(item)
            yield item
            queue.extend(step(item))


def memoized(method: _Method) -> _Method:
    """As ``functools.cache``, but the answers go when their object does."""

    @functools.wraps(method)
    def remembering(self: object, *arguments: object) -> object:
        answers = vars(self).setdefault(f"{method.__name__} answers", {})
        if arguments not in answers:
            answers[arguments] = method(self, *arguments)
        return answers[arguments]

    return cast(_Method, remembering)
