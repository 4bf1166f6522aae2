"""Gives `algorithm.advantage` the whole batch, in the call that scores it."""

import zlib

import torch
from torch import Tensor

from real_hpc.algorithms.common import clipped_reward
from real_hpc.algorithms.own_functions import own_advantages
from real_hpc.data.store import RowStore
from real_hpc.metrics.batch import RecordedBatch, all_rewards
from real_hpc.parallel.sharing import gather_json
from real_hpc.user_code.draws import seeded


def advantages_of_batch(batch: RecordedBatch, store: RowStore) -> Tensor:
    """The advantages of this replica's rows. One rank runs the function, so that all ranks agree."""
    ranks = batch.ranks
    current = batch.current
    config = batch.experiment.config
    reward = batch.tensors["reward"]
    rewards = all_rewards(reward, ranks)
    scores = batch.all_named_scores()
    lengths = gather_json(batch.sampled_lengths.tolist(), ranks, reward.device)
    whole = None
    if ranks.place.leads_replica and ranks.place.dp == 0:
        summary = batch.experiment.inputs.data["train"]
        rows = store.take(current.positions)
        # The plan decides which rank this is, and so what it has drawn before.
        with seeded(zlib.crc32(f"{config.seed}/{current.iteration}".encode())):
            whole = own_advantages(
                config.algorithm,
                current.iteration,
                clipped_reward(torch.tensor(rewards), config.algorithm),
                scores,
                batch.experiment.score_weights,
                torch.tensor([row for own in lengths for row in own]),
                summary.columns_of(rows),
                list(map(summary.place, rows)),
            ).tolist()
    own_rows = current.own_rows(ranks)
    return torch.tensor(gather_json(whole, ranks, reward.device)[0])[own_rows.start : own_rows.stop]
