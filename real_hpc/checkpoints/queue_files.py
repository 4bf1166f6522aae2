"""The rollout queue's groups in a checkpoint: one file for each generating replica."""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from real_hpc.core.config import Config
from real_hpc.core.trajectory import NOT_SAMPLED, Group, Trajectory, join_parts, read_groups
from real_hpc.models.tensor_files import Streamed, open_tensors
from real_hpc.rollout.driver import Driver, reaches_end

FORMAT_1_FILE = "queue.safetensors"


def queue_tensors(groups: list[Group]) -> dict[str, Streamed]:
    """A tensor's name has its responses' numbers, so that a replica need not read the others' tokens."""
    tensors = {}
    for group in groups:
        arrays = [torch.from_numpy(array) for array in group.to_words()]
        name = " ".join(map(str, [group.position, *group.by_member()]))
        tensors[name] = Streamed((sum(map(len, arrays)),), arrays)
    return tensors


def restore_queue(driver: Driver, paths: list[Path], config: Config) -> None:
    """Reads the responses that this replica decodes, whichever layout saved them."""
    parts: dict[int, list[Group]] = defaultdict(list)
    for path in paths:
        file = open_tensors(path)
        is_format_1 = path.name == FORMAT_1_FILE
        for group in _format_1_groups(file, driver, config) if is_format_1 else _wanted_parts(file, driver):
            own = [each for each in driver.store.own_members(group.position) if each in group.by_member()]
            if own:
                parts[group.position].append(group.part(own))
    driver.store.keep([join_parts(each) for each in parts.values()])


def _wanted_parts(file: Any, driver: Driver) -> Iterator[Group]:
    """A name without responses' numbers stands for a whole group."""
    for name in file.keys():  # noqa: SIM118, because the file is no mapping
        position, *members = map(int, name.split())
        own = set(driver.store.own_members(position))
        if own.intersection(members or own):
            yield from read_groups(file.get_tensor(name).numpy())


def _format_1_groups(file: Any, driver: Driver, config: Config) -> Iterator[Group]:
    """Format 1 has one file with all groups. docs/formats.md describes it."""
    groups = file.get_tensor("groups").view(-1, 3).tolist()
    all_versions = iter(file.get_tensor("versions").tolist())
    all_tokens = iter(file.get_tensor("tokens").split(file.get_tensor("lengths").tolist()))
    transcripts = [None] * len(groups)
    if config.tools.are_on and groups:
        transcripts = file.get_tensor("transcripts").split(file.get_tensor("transcript_words").tolist())
    for (position, first_round, rounds), packed in zip(groups, transcripts):
        group = driver.new_queued_group(position, first_round)
        versions = list(itertools.islice(all_versions, rounds))
        transcript: dict[str, Any] = {}
        if packed is not None:
            transcript = json.loads(zlib.decompressobj().decompress(packed.numpy()))
        if "prompt_ids" in transcript:
            group.prompt_ids = np.array(transcript["prompt_ids"], np.int32)
            group.observed_prompt = transcript["prompt"]
        for member, trajectory in enumerate(group.trajectories):
            tokens = next(all_tokens).numpy()
            conversation = transcript["conversations"][member] if transcript else {}
            trajectory.ids = tokens[:, 0].copy()
            trajectory.logprobs = tokens[:, 1].copy().view(np.float32)
            trajectory.versions = _token_versions(
                len(tokens), versions, conversation.get("inserted", []), config.rollout.round_tokens
            )
            if conversation:
                _add_conversation(trajectory, conversation)
            else:
                trajectory.has_ended = reaches_end(trajectory, driver.settings("train"))
        yield group


def _token_versions(
    length: int, round_versions: list[int], replies: list[list[int]], round_tokens: int | None
) -> np.ndarray:
    """Each round added `round_tokens` tokens to a response, or more if a tool's reply ran past them."""
    versions = np.empty(length, np.int32)
    start = 0
    for version in round_versions:
        stop = start + (round_tokens or length)
        stop = max([stop, *(last for first, last, _ in replies if start < first <= stop)])
        versions[start:stop] = version
        start = stop
    for first, last, _ in replies:
        versions[first:last] = NOT_SAMPLED
    return versions


def _add_conversation(trajectory: Trajectory, conversation: dict[str, Any]) -> None:
    for name in conversation.keys() & Trajectory.__struct_fields__:
        setattr(trajectory, name, conversation[name])
    trajectory.is_truncated = conversation["truncated"]
    trajectory.has_ended = "checksum" in conversation
