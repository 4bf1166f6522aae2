"""The trajectories behind a call's padded tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.trajectory import STARTS_SEGMENT, Group, Trajectory
from real_hpc.data.store import Row, padded


class Source(NamedTuple):
    group: Group
    trajectory: Trajectory
    shared: int
    """How many of a response's first tokens are the trajectory's."""


class Matched(NamedTuple):
    """Rows with their responses, and with each response's trajectory if the run has tools or an agent."""

    rows: list[Row]
    response: Tensor
    trajectories: list[list[Trajectory]]

    def select(self, rows: list[int]) -> "Matched":
        return Matched(
            [self.rows[at] for at in rows], self.response[rows], [self.trajectories[at] for at in rows]
        )


def sampled_flags(trajectory: Trajectory, length: int) -> np.ndarray:
    """The loss mask of a response that was made from the trajectory. Tokens past its end count as sampled."""
    flags = np.full(length, not trajectory.is_dropped)
    flags[: len(trajectory.ids)] &= trajectory.mask
    return flags


def padded_responses(groups: list[Group], responses: int, width: int) -> tuple[Tensor, Tensor]:
    """Ids and log-probabilities, as `Model.generate` returns them."""
    ids = np.full((len(groups), responses, width), -1, np.int64)
    logprobs = np.zeros(ids.shape, np.float32)
    for row, group in enumerate(groups):
        for member, trajectory in enumerate(group.trajectories):
            ids[row, member, : len(trajectory.ids)] = trajectory.ids
            logprobs[row, member, : len(trajectory.ids)] = trajectory.logprobs
    return torch.from_numpy(ids), torch.from_numpy(logprobs)


def _responses(response: Tensor) -> Iterator[tuple[int, int, np.ndarray]]:
    for row, members in enumerate(response.cpu().numpy()):
        for member, ids in enumerate(members):
            yield row, member, ids[ids >= 0]


def _closest(groups: list[Group], member: int, ids: np.ndarray) -> tuple[Trajectory | None, int]:
    """The trajectory that a response was made from, and how many of its first tokens are unchanged.

    An algorithm may select, reorder and cut responses. Among equal trajectories, the one at `member` wins.
    """
    candidates = [each for group in groups for each in group.trajectories]
    candidates = candidates[member : member + 1] + candidates
    for each in candidates:
        if np.array_equal(each.ids, ids):
            return each, len(ids)
    closest = max(candidates, key=lambda each: each.shared_length(ids), default=None)
    return closest, closest.shared_length(ids) if closest else 0


def _comes_from_data(ids: np.ndarray, row: Row) -> bool:
    return any(ids.tolist() == given[: len(ids)] for given in row.response_ids)


class BatchTrajectories:
    """A replica's rows in one call, with the groups that the call has generated or was sent."""

    def __init__(self, config: Config, positions: list[int], rows: list[Row]) -> None:
        self._config = config
        self._rows = rows
        self._groups: dict[int, list[Group]] = {position: [] for position in positions}
        self.has_episodes = config.has_episodes

    def add(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self._groups[group.position].append(group)

    def groups_of(self, call: str) -> list[list[Group]]:
        """For each row, the groups that one call has generated."""
        return [[group for group in groups if group.call == call] for groups in self._groups.values()]

    def loss_mask(self, response: Tensor) -> Tensor:
        if not self.has_episodes:
            return response >= 0
        mask = response.cpu().numpy() >= 0
        for row, members in enumerate(self.matching(response)):
            for member, trajectory in enumerate(members):
                mask[row, member] &= sampled_flags(trajectory, mask.shape[2])
        return torch.from_numpy(mask).to(response.device)

    def fresh_logprobs(self, call: str, version: int, prompt: Tensor, response: Tensor) -> Tensor:
        """The log-probabilities that `call` sampled with this weight version. Other tokens get NaN."""
        groups = [
            [group for group in own if np.array_equal(group.prompt_ids, ids[ids >= 0])]
            for own, ids in zip(self.groups_of(call), prompt.cpu().numpy())
        ]
        fresh = np.full(response.shape, np.nan, np.float32)
        for row, member, ids in _responses(response):
            source, shared = _closest(groups[row], member, ids)
            if source and not self._has_older_cache(source, version):
                # NaN marks a token that is not compared, so a sampler's own NaN becomes a large gap.
                logprobs = np.where(np.isnan(source.logprobs), -np.inf, source.logprobs)
                fresh[row, member, :shared] = np.where(source.versions == version, logprobs, np.nan)[:shared]
        return torch.from_numpy(fresh).to(response.device)

    def _has_older_cache(self, trajectory: Trajectory, version: int) -> bool:
        """With a kept cache or kept routes, even the newest tokens depend on the weights that began them."""
        keeps_older_state = self._config.rollout.keep_cache or trajectory.routes is not None
        return keeps_older_state and bool((trajectory.versions[trajectory.mask] != version).any())

    def sources(self, calls: list[str], prompt: Tensor, response: Tensor) -> list[list[Source | None]]:
        """By row, what each response was made from, among the groups that these calls gave to its prompt."""
        groups = [
            [
                group
                for group in own
                if group.call in calls and np.array_equal(group.prompt_ids, ids[ids >= 0])
            ]
            for own, ids in zip(self._groups.values(), prompt.cpu().numpy())
        ]
        found: list[list[Source | None]] = [[] for _ in groups]
        for row, member, ids in _responses(response):
            trajectory, shared = _closest(groups[row], member, ids)
            group = next((each for each in groups[row] if trajectory in each.trajectories), None)
            found[row].append(Source(group, trajectory, shared) if group and trajectory else None)
        return found

    def matching(self, response: Tensor) -> list[list[Trajectory]]:
        """Each response's trajectory, by row. A response that the model did not sample gets an empty one."""
        groups = list(self._groups.values())
        found: list[list[Trajectory]] = [[] for _ in groups]
        for row, member, ids in _responses(response):
            source, shared = _closest(groups[row], member, ids)
            if source and shared == len(ids) == len(source.ids):
                found[row].append(source)
            # An algorithm may close a response that it has cut with one token of its own.
            elif source and shared >= len(ids) - 1:
                found[row].append(source.cut(shared) if shared else Trajectory())
            elif source is None or _comes_from_data(ids, self._rows[row]):
                found[row].append(Trajectory())
            else:
                raise UserError(
                    "the algorithm has changed a response, so its loss mask is unknown: tools may have "
                    "written some of its tokens. With tools, it may select and reorder a prompt's responses, "
                    "cut off their ends and add one closing token, and nothing else"
                )
        return found

    def matched(self, response: Tensor) -> Matched:
        response = response.cpu()
        matching = self.matching(response) if self.has_episodes else [[] for _ in response]
        return Matched(self.rows[: len(response)], response, matching[: len(response)])

    @property
    def rows(self) -> list[Row]:
        """The rows, with the prompts that an environment or an agent has made of them."""
        rows = []
        for row, groups in zip(self._rows, self._groups.values()):
            group = next(
                (each for each in groups if each.observed_prompt or self._config.agent.function), None
            )
            if group:
                row = row._replace(prompt_ids=group.prompt_ids.tolist())
            if group and group.observed_prompt:
                row = row._replace(prompt=group.observed_prompt, given=group.observed_prompt)
            rows.append(row)
        return rows

    def observed(self, prompt: Tensor, response: Tensor) -> Tensor:
        """Gives each prompt that the algorithm has not changed as the model saw it before these responses."""
        config = self._config
        if not (config.tools.environment or config.agent.function):
            return prompt
        seen = (
            self._agents_prompts(response) if config.agent.function else [row.prompt_ids for row in self.rows]
        )
        given = (ids[ids >= 0].tolist() for ids in prompt.cpu())
        prompts = [own if ids == row.prompt_ids else ids for ids, row, own in zip(given, self._rows, seen)]
        return padded(prompts, max(prompt.shape[1], config.max_prompt_length or 0)).to(prompt.device)

    def _agents_prompts(self, response: Tensor) -> list[list[int]]:
        """Each use of `model.generate` has its own group, and an agent may begin those differently."""
        groups = list(self._groups.values())
        prompts: list[set[tuple[int, ...]]] = [set() for _ in groups]
        for row, member, ids in _responses(response):
            source, shared = _closest(groups[row], member, ids)
            if shared and shared >= len(ids) - 1:
                group = next(each for each in groups[row] if source in each.trajectories)
                prompts[row].add(tuple(group.prompt_ids.tolist()))
        if any(len(own) > 1 for own in prompts):
            raise UserError(
                "the algorithm has joined the responses of several uses of model.generate, and the agent "
                "began them with different prompts; give them to the model separately"
            )
        return [list(own.pop()) if own else row.prompt_ids for own, row in zip(prompts, self._rows)]

    def with_segment_starts(self, response: Tensor) -> Tensor:
        """The responses as a model is run on them. The marks travel with the tokens, to any replica."""
        if not self._config.agent.function:
            return response
        marked = response.cpu().clone()
        for row, members in enumerate(self.matching(response)):
            for member, trajectory in enumerate(members):
                marked[row, member, trajectory.segment_starts] |= STARTS_SEGMENT
        return marked
