"""The minimum cut of a directed graph, by Dinic's algorithm."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

Edge = tuple[Hashable, Hashable, float]  # An edge has a tail, a head and a capacity.


def minimum_cut(edges: Iterable[Edge], source: Hashable, sink: Hashable) -> set[Hashable]:
    """Returns the nodes on the source's side. Some cut must be finite."""
    spare: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
    for tail, head, capacity in edges:
        spare[tail][head] = spare[tail].get(head, 0) + capacity
        spare[head].setdefault(tail, 0)
    while True:
        levels, queue = {source: 0}, [source]
        for node in queue:
            for head, capacity in spare[node].items():
                if capacity and head not in levels:
                    levels[head] = levels[node] + 1
                    queue.append(head)
        if sink not in levels:
            return set(levels)
        onward = {
            node: [n for n in spare[node] if n == sink or levels.get(n) == level + 1]
            for node, level in levels.items()
        }
        path = [source]
        while path:
            node = path[-1]
            if node == sink:
                steps = list(pairwise(path))
                flow = min(spare[tail][head] for tail, head in steps)
                for tail, head in steps:
                    spare[tail][head] -= flow
                    spare[head][tail] += flow
                del path[next(n for n, (t, h) in enumerate(steps, 1) if not spare[t][h]) :]
            elif not onward[node]:
                path.pop()
            elif spare[node][head := onward[node][-1]] and (head == sink or onward[head]):
                path.append(head)
            else:
                onward[node].pop()
