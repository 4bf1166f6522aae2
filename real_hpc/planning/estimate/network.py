"""The time of a collective on any group of ranks, from a profile's curves within and between nodes."""

import math
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.block import Numbers
from real_hpc.planning.estimate.profile import Curve, Curves
from real_hpc.planning.plans.workload import divisors


@dataclass(frozen=True)
class Network:
    """A group has `ranks` members, which lie `stride` ranks apart. Sizes are those of a whole tensor."""

    curves: Curves
    node_size: int

    def among_neighbours(self, collective: str, size_bytes: Numbers, ranks: int) -> Numbers:
        """A collective on consecutive ranks. A layer waits for it, first within and then between nodes."""
        if ranks == 1:
            return 0.0
        in_node = min(ranks, self.node_size)
        seconds = self._in_node(collective, in_node)(size_bytes) if in_node > 1 else 0.0
        if ranks == in_node:
            return seconds
        passes = 2 if collective == "all_reduce" else 1
        leaving_bytes = size_bytes * (1 - in_node / ranks) / in_node
        return seconds + passes * self.curves["send_between_nodes"](leaving_bytes)

    def ring(self, collective: str, size_bytes: float, ranks: Numbers, stride: int) -> Numbers:
        """A large collective, which moves data within and between nodes at the same time."""
        in_node = self._members_in_node(ranks, stride)
        sizes = divisors(self.node_size)
        measured = [0.0] + [float(self.curves[f"{collective}/{size}"](size_bytes)) for size in sizes[1:]]
        seconds = np.interp(in_node, sizes, measured)
        if "send_between_nodes" not in self.curves:
            return seconds
        # A ring leaves each node through as many network links as it has members there.
        between = self.curves["send_between_nodes"](size_bytes * (ranks - 1) / ranks / in_node)
        return np.maximum(seconds, between * (ranks > in_node))

    def ring_latency(self, ranks: Numbers, stride: int) -> Numbers:
        """The time that a ring's first bytes take to pass all its further nodes."""
        if "send_between_nodes" not in self.curves:
            return 0.0
        nodes = np.ceil(ranks / self._members_in_node(ranks, stride))
        return np.maximum(0, nodes - 2) * self.curves["send_between_nodes"](1)

    def all_to_all(self, size_bytes: Numbers, ranks: int, stride: int = 1) -> Numbers:
        """Each rank sends every member a part of its `size_bytes`. In a node, an all-gather moves as much."""
        if ranks == 1:
            return 0.0
        in_node = ranks
        if "send_between_nodes" in self.curves:
            in_node = max(1, math.gcd(ranks * stride, self.node_size) // stride)
        near = self._in_node("all_gather", in_node)(size_bytes * in_node / ranks) if in_node > 1 else 0.0
        if ranks == in_node:
            return near
        return np.maximum(near, self.curves["send_between_nodes"](size_bytes * (1 - in_node / ranks)))

    def _members_in_node(self, ranks: Numbers, stride: int) -> Numbers:
        return np.minimum(ranks, max(1, self.node_size // stride))

    def _in_node(self, collective: str, ranks: int) -> Curve:
        """Only the divisors of a node are profiled, so another group takes the next larger one's curve."""
        return self.curves[f"{collective}/{min(size for size in divisors(self.node_size) if size >= ranks)}"]
