"""Responses go to the replicas that decode them, and come back to their rows unchanged."""

from unittest.mock import patch

import numpy as np

from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.rollout.replicas import Replicas
from tests.support.ranks import on_ranks

CASES = [(rows, responses, keeps) for rows in (1, 5) for responses in (1, 2, 7) for keeps in (False, True)]


def tokens(position, member):
    return list(range(position, position + 9 * member))


def decode_everywhere(device):
    ranks = GroupFactory(device).groups(Layout(dp=3))
    decoded = {}
    for rows, responses, keeps in CASES:
        replicas = Replicas(ranks, device, keeps)
        positions = [50 - 7 * row for row in range(rows)]
        own = [positions[row] for row in ranks.layout.rows(ranks.place.dp, rows)]
        groups = [
            Group("sample", at, np.array([at], np.int32), [Trajectory(key) for key in range(responses)])
            for at in own
        ]
        with patch("real_hpc.parallel.sharing.BUCKET_BYTES", 400):  # so that parts straddle buckets
            parts = replicas.scatter(groups, positions)
            for part in parts:
                for each in part.trajectories:
                    ids = tokens(int(part.prompt_ids[0]), each.key)
                    each.extend(ids, [0.0] * len(ids), 0)
            gathered = replicas.gather(parts, positions)
        expected = [[tokens(at, member) for member in range(responses)] for at in own]
        assert [[each.ids.tolist() for each in group.trajectories] for group in gathered] == expected
        decoded[rows, responses, keeps] = [len(part.trajectories) for part in parts]
    return decoded


def test_responses_are_spread_evenly_unless_groups_are_kept_and_all_come_back(device):
    results = on_ranks(3, device, decode_everywhere)
    for rows, responses, keeps in CASES:
        sizes = [decoded[rows, responses, keeps] for decoded in results]
        totals = list(map(sum, sizes))
        assert sum(totals) == rows * responses
        if keeps:
            assert {size for own in sizes for size in own} == {responses}
        else:
            assert max(totals) - min(totals) <= 1
            assert max(size for own in sizes for size in own) == -(-responses // 3)
