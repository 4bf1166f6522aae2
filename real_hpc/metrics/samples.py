"""Writes a batch's first responses to the samples' file."""

import json
import math
from typing import Any

from real_hpc.core.config import Config
from real_hpc.core.files import PRIVATE
from real_hpc.metrics.batch import RecordedBatch
from real_hpc.parallel.sharing import share_lines
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.texts import decode_groups, response_text


def write_samples(batch: RecordedBatch) -> None:
    """The replicas' leading ranks call this together. The first of them writes the file."""
    if not ({"prompt", "response"} <= set(batch.tensors) and batch.ranks.place.leads_replica):
        return
    response = batch.tensors["response"]
    responses = response.shape[1]
    limit = _sample_limit(batch.experiment.config, batch.current, responses)
    ranks = batch.ranks
    folder = batch.experiment.folder
    path = folder.samples if batch.current.split == "train" else folder.evaluation_samples
    shares = [ranks.layout.rows(dp, len(batch.current.positions)) for dp in range(ranks.layout.dp)]
    counts = [min(limit, rows.stop * responses) - rows.start * responses for rows in shares]
    count = counts[ranks.place.dp]
    samples = _samples(batch, -(-count // responses))[:count] if count > 0 else []
    own = "".join(json.dumps(sample) + "\n" for sample in samples).encode()
    for replica in range(ranks.layout.dp):  # one at a time, so that no rank holds the whole batch's text
        if counts[replica] <= 0:
            continue
        lines = own if replica == ranks.place.dp else b""
        if replica:
            lines = share_lines(lines, 0, 1, [ranks.dp], response.device)
        if ranks.place.dp == 0:
            if batch.experiment.config.has_episodes:  # A tool's output may quote a secret.
                path.touch(PRIVATE)
            with path.open("ab") as file:
                file.write(lines.lstrip(b" "))


def _sample_limit(config: Config, current: Round, responses: int) -> int:
    """How many of a round's responses are written out. An evaluation keeps whole groups."""
    limit = config.logging.samples if current.split == "train" else config.evaluation.samples
    if limit < 0:
        return len(current.positions) * responses
    if current.split == "train":
        return limit
    prompts = -(-limit // (config.evaluation.responses or responses))
    return max(0, prompts - current.positions[0]) * responses


def _samples(batch: RecordedBatch, rows: int) -> list[dict[str, Any]]:
    """The samples of the replica's first `rows` rows."""
    response = batch.tensors["response"][:rows]
    matched = batch.trajectories.matched(response)
    decoded = decode_groups(batch.experiment, matched)
    masks = batch.trajectories.loss_mask(response).cpu() if batch.trajectories.has_episodes else None
    rewards = batch.tensors["reward"][:rows].float().tolist() if "reward" in batch.tensors else None
    summary = batch.experiment.inputs.data[batch.current.split]
    samples = []
    for index, (row, group) in enumerate(zip(matched.rows, decoded)):
        for member, ids in enumerate(group["ids"]):
            reward = rewards[index][member] if rewards else math.nan
            sample = {
                "iteration": batch.current.iteration,
                "prompt": row.given or group["prompt"],
                "response": response_text(batch.experiment, ids),
                "prompt_ids": row.prompt_ids,
                "response_ids": ids,
                "reward": None if math.isnan(reward) else reward,
                "scores": batch.named_scores(index, member),
                "row": row.place_in_data,
                "line": abs(row.number),
                "data_source": summary.data_source(row),
            }
            if masks is not None:
                sample["loss_mask"] = masks[index, member, : len(ids)].int().tolist()
                sample["messages"] = group["messages"][member]
            if batch.experiment.config.agent.function:
                sample["segment_starts"] = matched.trajectories[index][member].segment_starts
            samples.append(sample | batch.extras.get((index, member), {}))
    return samples
