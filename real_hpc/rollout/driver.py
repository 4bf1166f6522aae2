"""Turns prompts into trajectories. A synchronous run uses the same driver, with an empty store."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from real_hpc.core.trajectory import Group, Trajectory, join_groups, read_groups
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import Engine, Output, Request
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.parallel.sharing import Mean, gather_json, share_words
from real_hpc.planning.plans.workload import evaluated_calls
from real_hpc.rollout.early_scoring import EarlySender
from real_hpc.rollout.queue import check_request_ahead
from real_hpc.rollout.replicas import Replicas
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.routes import RouteRecorder, first_missing_position
from real_hpc.rollout.store import GroupStore
from real_hpc.rollout.texts import stop_strings
from real_hpc.rollout.tools.dialogue import Dialogue, episodes_of
from real_hpc.rollout.tools.toolbox import Episode


def sampling_temperature(experiment: Experiment) -> float:
    """Log-probabilities of sampled tokens are always computed at the sampling temperature."""
    return (experiment.config.generation.temperature or 1.0) if experiment.graph.generates else 1.0


@dataclass
class Driver:
    """One rank's part of one generate call. All ranks of the call's mesh use it together."""

    experiment: Experiment
    call: str
    replicas: Replicas
    engine: Callable[[], Engine]
    """The driver calls this only when it samples, because the layout may have no weights in other steps."""
    dialogue: Dialogue | None
    """Only a replica's leading rank has a dialogue, and only in a run with tools."""
    rows: dict[str, RowStore]
    """The rows of each split."""
    early: EarlySender | None = None
    """Only a replica's leading rank has this, and only if groups are scored as soon as they end."""

    def __post_init__(self) -> None:
        responses = self.experiment.graph.calls[self.call].responses
        self._all_members = range(responses)
        self._has_tools = self.experiment.config.tools.are_on
        self.ranks = self.replicas.ranks
        self.device = self.replicas.device
        self.store = GroupStore(self.replicas, self.experiment.config.batch_size, responses)
        self._drafted_tokens = 0
        self._checks = 0

    def has_sampled_ahead(self, current: Round) -> bool:
        return current.split == "train" and self.call in self.experiment.workload.queued_calls

    def generate(self, current: Round, prompt: Tensor, *, earlier_uses: int, greedy: bool) -> list[Group]:
        """Returns the finished groups of this replica's rows.

        `earlier_uses` is how often the call has already generated in this round.
        """
        positions = current.own_positions(self.ranks)
        prompts = [ids[ids >= 0] for ids in prompt.cpu().numpy()]
        if self.has_sampled_ahead(current):
            rows = self.rows["train"].take(positions)
            differs = any(ids.tolist() != row.prompt_ids for ids, row in zip(prompts, rows))
            check_request_ahead(self.call, earlier_uses=earlier_uses, greedy=greedy, has_own_prompts=differs)
            return self.store.take(current)
        # Every evaluation gets the same noise, so that two evaluations differ only by the weights.
        number = current.iteration if current.split == "train" else 0
        noise = self._noise(number, current.split, earlier_uses)
        members = self.members(current)
        groups = [self._new_group(position, ids, noise, members) for position, ids in zip(positions, prompts)]
        parts = self.replicas.scatter(groups, current.positions)
        parts = self._advance(parts, current, self.settings(current.split, greedy=greedy), None)
        if self.early:
            self.early.flush()
        return self.replicas.gather(parts, current.positions)

    def sample_ahead(self, current: Round) -> list[int]:
        """Starts or continues the round's groups. Returns the positions of the finished groups."""
        self.store.begin(current)
        parts = [
            self.store.copy_of(position) or self.new_queued_group(position, current.number).part(members)
            for position in current.positions
            if (members := self.store.own_members(position))
        ]
        round_tokens = self.experiment.config.rollout.round_tokens
        parts = self._advance(parts, current, self.settings("train"), round_tokens)
        self.store.keep(parts)
        unfinished = gather_json(
            [part.position for part in parts if not part.has_ended], self.ranks, self.device
        )
        finished = sorted(set(current.positions).difference(*unfinished))
        if self.early:
            self.early.end_round(current, finished, parts)
        return finished

    def draft_metrics(self) -> dict[str, Mean]:
        """What the drafter has gained since this was last asked."""
        if not self.experiment.config.generation.drafter:
            return {}
        by_replica = gather_json((self._drafted_tokens, self._checks), self.ranks, self.device)
        tokens, checks = map(sum, zip(*by_replica))
        self._drafted_tokens = 0
        self._checks = 0
        return {"accepted_tokens": Mean(tokens / checks, checks)} if checks else {}

    def new_queued_group(self, position: int, round_number: int) -> Group:
        [row] = self.rows["train"].take([position])
        noise = self._noise(round_number, "train", 0)
        return self._new_group(position, np.array(row.prompt_ids), noise, self._all_members)

    def members(self, current: Round) -> Sequence[int]:
        """Which of each prompt's responses a round samples."""
        is_sampling_call = self.call == self.experiment.graph.sampling_call
        return current.members if current.members and is_sampling_call else self._all_members

    def settings(self, split: str, *, greedy: bool = False) -> Sampling:
        experiment = self.experiment
        generation = experiment.config.generation
        temperature = generation.temperature
        if split != "train" and experiment.config.evaluation.temperature is not None:
            temperature = experiment.config.evaluation.temperature
        return Sampling(
            experiment.new_tokens,
            temperature or sampling_temperature(experiment),
            generation.top_k,
            generation.top_p,
            greedy or temperature == 0,
            () if generation.ignore_eos else tuple(experiment.inputs.stop_tokens),
            stop_strings(experiment),
            takes_replies=self._has_tools,
            with_adapters=self.call not in experiment.graph.base_calls,
        )

    def _noise(self, number: int, split: str, earlier_uses: int) -> str:
        return f"{self.experiment.config.seed}/{number}/{split}/{self.call}/{earlier_uses}"

    def _new_group(self, position: int, prompt: np.ndarray, noise: str, members: Sequence[int]) -> Group:
        keys = sequence_keys(noise, [position], members[-1] + 1)[0, members[0] :].tolist()
        trajectories = [Trajectory(key, limit) for key, limit in zip(keys, self._limits(keys))]
        return Group(self.call, position, prompt.astype(np.int32), trajectories)

    def _limits(self, keys: list[int]) -> list[int]:
        """Synthetic lengths follow from a group's sampling keys, so they are the same under any plan."""
        if self._has_tools or not self.experiment.config.data.synthetic:
            return [self.experiment.new_tokens] * len(keys)
        lengths = self.experiment.expected_lengths.responses
        return lengths.draw(np.random.RandomState(keys[0] % 2**32), len(keys))

    def _advance(
        self, groups: list[Group], current: Round, settings: Sampling, round_tokens: int | None
    ) -> list[Group]:
        """Samples until each response has ended, or has gained `round_tokens`."""
        if self.experiment.config.tools.environment:
            if self.dialogue:
                self.dialogue.reset(self._episodes(groups, current.split))
            groups = self._share_leaders_groups(groups)
        unfinished = [(group, each) for group in groups for each in group.trajectories if not each.has_ended]
        keep_cache = self.experiment.config.rollout.keep_cache
        requests = list(_requests(groups, round_tokens, keep_cache, self._records_routes(current)))
        routes = RouteRecorder(self.ranks, self.device)
        episodes = self._episodes(groups, current.split) if self.dialogue else []
        engine = self.engine()
        for number, request in enumerate(requests):
            engine.submit(number, request, settings)
        unsent = {group.position: group for group, _ in unfinished}
        decoding = Counter(group.position for group, _ in unfinished)
        while engine.is_busy:
            for output in engine.step(self._replies):
                group, trajectory = unfinished[output.number]
                self._record(output, requests[output.number], trajectory, current.version)
                routes.add(trajectory, requests[output.number], output)
                if self.dialogue and output.awaits_reply:
                    self.dialogue.answer(output.number, episodes[output.number])
                elif not self._has_tools:
                    trajectory.has_ended = reaches_end(trajectory, settings)
                decoding[group.position] -= not output.awaits_reply
                if not decoding[group.position] and group.has_ended:
                    self._send_ended(current, [unsent.pop(group.position)])
        if self.dialogue:
            self.dialogue.end_at_limit(episodes)
            self._send_ended(current, [group for group in unsent.values() if group.has_ended])
        routes.finish()
        return self._share_leaders_groups(groups) if self._has_tools else groups

    def _records_routes(self, current: Round) -> bool:
        graph = self.experiment.graph
        readers = graph.route_readers(self.call)
        return bool(readers if current.split == "train" else readers & evaluated_calls(graph))

    def _record(self, output: Output, request: Request, trajectory: Trajectory, version: int) -> None:
        # The engine repeats all that the response has gained since it was submitted.
        known = len(trajectory.ids) - len(request.response)
        trajectory.extend(output.tokens[known:], output.logprobs[known:], version)
        if output.checks and not output.awaits_reply:
            self._drafted_tokens += int(trajectory.mask[len(request.response) :].sum())
            self._checks += output.checks

    def _send_ended(self, current: Round, parts: list[Group]) -> None:
        if self.early:
            for part in parts:
                self.early.send(current, part.without_routes(), len(self.members(current)))

    def _replies(self, wait: bool) -> list[tuple[int, list[int]]]:
        """The engine calls this only on a replica's leading rank, and only in a run with tools."""
        assert self.dialogue is not None
        return self.dialogue.replies(wait=wait)

    def _episodes(self, groups: list[Group], split: str) -> list[Episode]:
        """The episodes of the unfinished responses, in the order of their requests."""
        rows = self.rows[split].take([group.position for group in groups])
        return [
            episode
            for group, row in zip(groups, rows)
            for episode in episodes_of(group, row, self.experiment, split)
            if not episode.trajectory.has_ended
        ]

    def _share_leaders_groups(self, groups: list[Group]) -> list[Group]:
        """Only a replica's leading rank runs the tools, so it sends its groups to the other ranks."""
        ranks = self.ranks
        if ranks.layout.tp * ranks.layout.pp == 1:
            return groups
        own = join_groups(groups if ranks.place.leads_replica else [])
        words = share_words(own, 0, 1, (ranks.tp, ranks.pp), self.device)
        return groups if ranks.place.leads_replica else list(read_groups(words))


def reaches_end(trajectory: Trajectory, settings: Sampling) -> bool:
    """Whether a response has ended. This holds only without tools, where a response has one turn."""
    return len(trajectory.ids) >= trajectory.limit or settings.stops(trajectory.ids.data)


def _requests(
    groups: list[Group], round_tokens: int | None, keep_cache: bool, with_routes: bool
) -> Iterator[Request]:
    """A request for each unfinished response."""
    for group in groups:
        prompt = tuple(group.prompt_ids.tolist())
        for member, each in group.by_member().items():
            if not each.has_ended:
                most = min(each.limit, len(each.ids) + (round_tokens or each.limit))
                keeps_cache = keep_cache and most < each.limit
                routes_from = first_missing_position(group, member) if with_routes else None
                response = tuple(each.ids.tolist())
                yield Request(prompt, each.key, response, most, each.turn_start, keeps_cache, routes_from)
