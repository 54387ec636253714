"""Gathers like nodes into few batches, each of which can become one node without making a cycle."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping


def batch(before: Mapping[str, Collection[str]], kinds: Mapping[str, Hashable]) -> list[list[str]]:
    """Batches of the nodes in `kinds`, all of one kind each, in an order in which they can run.

    `before` has every node, in execution order, with the nodes it waits for. A batch takes in whatever
    becomes ready, and is closed only when its kind is used up or nothing else can run. With one
    kind that gives the fewest batches possible.
    """
    after: dict[str, list[str]] = {name: [] for name in before}
    for name, sources in before.items():
        for source in sources:
            after[source].append(name)
    waiting = {name: len(sources) for name, sources in before.items()}
    ready = [name for name, count in waiting.items() if not count]
    left = Counter(kinds.values())
    position = {name: index for index, name in enumerate(before)}
    growing: dict[Hashable, list[str]] = {}
    held: set[str] = set()
    closed: list[list[str]] = []

    def release(source: str, *, alike: bool) -> None:
        for name in after[source]:
            if (source in kinds and kinds.get(name) == kinds[source]) == alike:
                waiting[name] -= 1
                if not waiting[name]:
                    ready.append(name)

    def close(kind: Hashable) -> None:
        closed.append(sorted(growing.pop(kind), key=position.__getitem__))
        for name in closed[-1]:
            held.remove(name)
            release(name, alike=False)

    def drain() -> None:
        while ready:
            name = ready.pop()
            if name not in kinds:
                release(name, alike=False)
                continue
            growing.setdefault(kinds[name], []).append(name)
            held.add(name)
            release(name, alike=True)
            left[kinds[name]] -= 1
            if not left[kinds[name]]:
                close(kinds[name])

    drain()
    for name, sources in before.items():
        for source in sources:
            if waiting[name] and source in held and kinds.get(name) != kinds[source]:
                close(kinds[source])
                drain()
    return closed
