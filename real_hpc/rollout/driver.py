"""Turns prompts into trajectories. A synchronous run uses the same driver, with an empty store."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from real_hpc.core.errors import UserError
from real_hpc.core.trajectory import Group, Trajectory, join_groups, read_groups
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import CollectReplies, Engine, Output
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.parallel.sharing import Mean, gather_json, share_words
from real_hpc.planning.plans.workload import evaluated_calls
from real_hpc.rollout.agents.exchanges import with_shared_prompt
from real_hpc.rollout.early_scoring import EarlySender
from real_hpc.rollout.episodes import Player, Sampler, episodes_of
from real_hpc.rollout.queue import check_request_ahead
from real_hpc.rollout.replicas import Replicas
from real_hpc.rollout.requests import Terms, append_routes
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.routes import RouteRecorder
from real_hpc.rollout.store import GroupStore
from real_hpc.rollout.texts import stop_strings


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
    player: Player | None
    """Only a replica's leading rank has a player, and only in a run with tools or an agent."""
    rows: dict[str, RowStore]
    """The rows of each split."""
    early: EarlySender | None = None
    """Only a replica's leading rank has this, and only if groups are scored as soon as they end."""

    def __post_init__(self) -> None:
        responses = self.experiment.graph.calls[self.call].responses
        self._all_members = range(responses)
        self._has_episodes = self.experiment.config.has_episodes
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
        config = self.experiment.config
        prompts = [ids[ids >= 0] for ids in prompt.cpu().numpy()]
        if config.agent.function and self._are_own_prompts(current, prompts):
            raise UserError(f"{self.call} changes the prompts, and an agent gets only the data's rows")
        if self.has_sampled_ahead(current):
            differs = self._are_own_prompts(current, prompts)
            check_request_ahead(self.call, earlier_uses=earlier_uses, greedy=greedy, has_own_prompts=differs)
            groups = self.store.take(current)
        else:
            groups = self._sample_now(current, prompts, earlier_uses, greedy)
        return [with_shared_prompt(group, config) for group in groups]

    def _are_own_prompts(self, current: Round, prompts: list[np.ndarray]) -> bool:
        rows = self.rows[current.split].take(current.own_positions(self.ranks))
        return any(ids.tolist() != row.prompt_ids for ids, row in zip(prompts, rows))

    def _sample_now(
        self, current: Round, prompts: list[np.ndarray], earlier_uses: int, greedy: bool
    ) -> list[Group]:
        positions = current.own_positions(self.ranks)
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
            takes_replies=self._has_episodes,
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
        if self._has_episodes or not self.experiment.config.data.synthetic:
            return [self.experiment.new_tokens] * len(keys)
        lengths = self.experiment.expected_lengths.responses
        return lengths.draw(np.random.RandomState(keys[0] % 2**32), len(keys))

    def _advance(
        self, groups: list[Group], current: Round, settings: Sampling, round_tokens: int | None
    ) -> list[Group]:
        """Samples until each response has ended, or has gained `round_tokens`."""
        keeps_cache = self.experiment.config.rollout.keep_cache
        terms = Terms(settings, current.version, round_tokens, keeps_cache, self._records_routes(current))
        unfinished = [(group, each) for group in groups for each in group.trajectories if not each.has_ended]
        if not unfinished:
            return groups
        decoding = Counter(group.position for group, _ in unfinished)

        def leave_round(group: Group) -> None:
            decoding[group.position] -= 1
            if self.early and not decoding[group.position] and group.has_ended:
                self.early.send(current, group.without_routes(), len(self.members(current)))

        if not self._has_episodes:
            self._sample(groups, terms, leave_round)
            return groups
        self._play(unfinished, current.split, terms, leave_round)
        return self._share_leaders_groups(groups)

    def _sample(self, groups: list[Group], terms: Terms, leave_round: Callable[[Group], None]) -> None:
        """Responses of one turn need no leader, because every rank gets all that there is to know of them."""
        started = [(group, *each) for group in groups for each in terms.requests(group)]
        engine = self.engine()
        for number, (_, _, request) in enumerate(started):
            engine.submit(number, request, terms.settings)

        def record(output: Output) -> None:
            group, trajectory, _ = started[output.number]
            trajectory.extend(output.tokens, output.logprobs, terms.version)
            trajectory.has_ended = reaches_end(trajectory, terms.settings)
            self._drafted_tokens += len(output.tokens) if output.checks else 0
            self._checks += output.checks
            leave_round(group)

        for number, routes in self._run(engine, record, None).items():
            _, trajectory, request = started[number]
            append_routes(trajectory, request, routes)

    def _play(
        self,
        unfinished: list[tuple[Group, Trajectory]],
        split: str,
        terms: Terms,
        leave_round: Callable[[Group], None],
    ) -> None:
        """The leading rank's player starts and continues all responses. The other ranks only decode."""
        engine = self.engine()
        engine.listen(terms.settings, len(unfinished), max(len(group.prompt_ids) for group, _ in unfinished))
        if self.player is None:
            self._run(engine, lambda _: None, lambda _: [])
            return
        sampler = Sampler(terms, len(unfinished), lambda episode: leave_round(episode.group))
        self.player.begin_round(episodes_of(unfinished, self.rows[split], self.experiment, split), sampler)
        self.player.end_round(self._run(engine, sampler.deliver, sampler.collect_replies))
        self._drafted_tokens += sampler.drafted_tokens
        self._checks += sampler.checks

    def _run(
        self, engine: Engine, record: Callable[[Output], None], collect_replies: CollectReplies | None
    ) -> dict[int, np.ndarray]:
        """Steps the engine until it is idle. Returns the routes of the responses that asked for them."""
        routes = RouteRecorder(self.ranks, self.device)
        while engine.is_busy:
            for output in engine.step(collect_replies):
                routes.add(output)
                record(output)
        return routes.finish()

    def _records_routes(self, current: Round) -> bool:
        graph = self.experiment.graph
        readers = graph.route_readers(self.call)
        return bool(readers if current.split == "train" else readers & evaluated_calls(graph))

    def _share_leaders_groups(self, groups: list[Group]) -> list[Group]:
        """Only a replica's leading rank plays the episodes, so it sends its groups to the other ranks."""
        ranks = self.ranks
        if ranks.layout.tp * ranks.layout.pp == 1:
            return groups
        own = join_groups(groups if ranks.place.leads_replica else [])
        words = share_words(own, 0, 1, (ranks.tp, ranks.pp), self.device)
        return groups if ranks.place.leads_replica else list(read_groups(words))


def reaches_end(trajectory: Trajectory, settings: Sampling) -> bool:
    """Whether a response has ended. This holds only without tools, where a response has one turn."""
    return len(trajectory.ids) >= trajectory.limit or settings.stops(trajectory.ids.data)
