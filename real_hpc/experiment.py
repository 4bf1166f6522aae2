"""A run as every job sees it: its config, and what the login node found out about its inputs."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from real_hpc.algorithms import build_graph
from real_hpc.backend.traits import TRAITS
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import PRIVATE
from real_hpc.core.graph import DataflowGraph
from real_hpc.core.lengths import LOG_NORMAL, Lengths
from real_hpc.core.manifest import Manifest
from real_hpc.core.periods import Period, with_new_period
from real_hpc.core.run_folder import FORMAT, RunFolder
from real_hpc.core.stored import write_record
from real_hpc.inputs import Inputs, code_of, read_inputs
from real_hpc.models.spec import AnyModel, ModelShape
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.drafts import Drafts, assumed_drafts
from real_hpc.planning.plans.expert_load import ASSUMED_SKEW
from real_hpc.planning.plans.rollout import Rollout
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.planning.plans.workload import Evaluation, Workload
from real_hpc.rewards.signatures import MODEL_SCORE, distinct_names, name_of
from real_hpc.user_code.copies import CodeCopy
from real_hpc.user_code.loading import using_copy


def _first_known(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


@dataclass
class Experiment:
    folder: RunFolder
    config: Config
    inputs: Inputs

    @classmethod
    def load(cls, folder: RunFolder) -> "Experiment":
        return cls(folder, folder.read_config(), read_inputs(folder))

    def with_inputs(self, inputs: Inputs) -> "Experiment":
        """The graph is shared, because building it again would run the user's algorithm file again."""
        changed = Experiment(self.folder, self.config, inputs)
        changed.graph = self.graph
        changed.models = self.models
        return changed

    def save(self) -> None:
        self.save_inputs()
        self.folder.write_config(self.config)

    def save_inputs(self) -> None:
        inputs = replace(self.inputs, iterations=self.iterations if self.inputs.data else None)
        write_record(self.folder.manifest, inputs, format=FORMAT, mode=PRIVATE)

    def rows_file(self, split: str) -> Path:
        return self.folder.rows(split, self.inputs.data[split].version)

    @functools.cached_property
    def graph(self) -> DataflowGraph:
        with using_copy(self.code):
            return build_graph(self.config, actor_has_experts=self.actor_has_experts)

    @property
    def actor_has_experts(self) -> bool:
        return "actor" in self.models and self.models["actor"].has_experts

    @property
    def code(self) -> CodeCopy | None:
        return code_of(self.folder, self.inputs)

    @functools.cached_property
    def models(self) -> dict[str, AnyModel]:
        return {name: source.unsharded or source.shape(name) for name, source in self.inputs.models.items()}

    @functools.cached_property
    def workload(self) -> Workload:
        config = self.config
        cluster = self.config.cluster
        rows = self.inputs.train_data
        settings = config.evaluation
        held_out = (
            self.inputs.data["eval"].rows if "eval" in self.inputs.data else self.inputs.planned_eval_rows
        )
        dtype_bytes = 4 if config.dtype == "float32" else 2
        seconds = config.plan.reward_seconds
        function_seconds = None if seconds is None else seconds / config.reward.workers
        inputs = self.inputs
        uses_vllm = config.generation.engine == "vllm"
        keeps_cache = config.rollout.keep_cache and config.rollout.round_tokens
        skew = _first_known(inputs.measured_expert_skew, config.plan.expert_skew, inputs.earlier_expert_skew)
        return Workload(
            self.graph,
            self.models,
            config.batch_size,
            self._lengths(),
            dtype_bytes,
            cluster.nodes,
            cluster.node_size,
            TRAITS[cluster.device],
            self.inputs.node_memory_bytes or math.inf,
            self.inputs.measured_function_seconds or function_seconds,
            self.iterations if rows else config.iterations,
            Evaluation(held_out, settings.every, settings.at_start, settings.responses) if held_out else None,
            self._rollout(),
            self._tool_load() if self._plans_for_tools else None,
            engine="vllm" if uses_vllm else "builtin",
            is_custom=config.algorithm.file is not None,
            drafter_shape=self.inputs.drafter.shape if self.inputs.drafter else None,
            quantization=config.generation.quantization,
            top_k=config.generation.top_k,
            top_p=config.generation.top_p,
            scores_early=self._scores_early,
            equal_share=_first_known(
                inputs.measured_equal_share, config.plan.equal_share, inputs.earlier_equal_share
            )
            or 0.0,
            kept_cache_call=self.graph.sampling_call if keeps_cache else None,
            drafts=self._drafts() if uses_vllm else None,
            fp8_cache=uses_vllm and bool(config.generation.cache_dtype),
            expert_skew=ASSUMED_SKEW if skew is None else skew,
        )

    @property
    def accepted_tokens(self) -> float:
        """The tokens that a decode step is expected to give, if there is a drafter."""
        inputs = self.inputs
        given = self.config.plan.accepted_tokens
        return max(1.0, inputs.measured_accepted_tokens or given or inputs.earlier_accepted_tokens or 1.0)

    def _drafts(self) -> Drafts | None:
        """Only a run that is just planned, and so has no data, may assume a drafter that is not named."""
        generation = self.config.generation
        accepted = self.accepted_tokens
        tokens = generation.draft_tokens
        if generation.drafter:
            accepted = min(accepted, tokens + 1)
            if drafter := self.inputs.drafter:
                sizes = drafter.parameters, drafter.layers, drafter.cache_width, drafter.kv_heads
                return Drafts(tokens, accepted, *sizes)
        elif self.inputs.data or accepted == 1:
            return None
        else:
            # A drafter is not always right, so it drafts more than the `accepted - 1` tokens that it adds.
            tokens = max(tokens, math.floor(accepted))
        actor = self.models.get("actor")
        return assumed_drafts(actor, tokens, accepted) if isinstance(actor, ModelShape) else None

    @property
    def _scores_early(self) -> bool:
        """A custom algorithm may change or choose responses before it has them scored."""
        reward = self.config.reward
        if not (reward.score_early and reward.function) or self.config.algorithm.file:
            return False
        return self.graph.generates and "reward" in self.models and not self.models["reward"].parameters

    @property
    def _plans_for_tools(self) -> bool:
        plan = self.config.plan
        expects_some = plan.tool_turns or plan.tool_tokens or plan.tool_seconds
        return self.graph.generates and bool(self.config.has_episodes or expects_some)

    def _tool_load(self) -> ToolLoad:
        if self.inputs.measured_tools:
            return self.inputs.measured_tools
        plan = self.config.plan
        earlier = self.inputs.earlier_tools or ToolLoad()
        given = {"turns": plan.tool_turns, "tokens": plan.tool_tokens}
        given |= {"prompt_tokens": self.config.lengths.mean_prompt}
        given |= {"seconds": plan.tool_seconds, "longest_seconds": plan.tool_seconds}
        return replace(earlier, **{name: value for name, value in given.items() if value is not None})

    def _rollout(self) -> Rollout | None:
        settings = self.config.rollout
        if settings.keep_cache and not settings.round_tokens:
            raise UserError(
                "rollout.keep_cache keeps the cache of a response that a round interrupts, so it needs "
                "rollout.round_tokens. Two thirds of the mean response's length is a good start"
            )
        if not settings.uses_queue:
            return None
        dropped = self.inputs.measured_dropped_share
        dropped = self.config.plan.dropped_share if dropped is None else dropped
        drops = settings.drop_equal_rewards
        rollout = Rollout(settings.staleness, settings.round_tokens, drops, dropped if drops else 0.0)
        if reason := rollout.refusal(self.graph):
            raise UserError(
                f"algorithm={self.config.algorithm.name} cannot use these rollout.* settings: {reason}"
            )
        return rollout

    @functools.cached_property
    def expected_lengths(self) -> Lengths:
        """The lengths that the settings alone give. Synthetic data is drawn from these lengths."""
        config = self.config
        given = self.config.lengths
        prompt = config.max_prompt_length or config.context_length // 2
        response = self.new_tokens if self.graph.generates else config.context_length - prompt
        mean_prompt = min(given.mean_prompt or prompt, prompt)
        longest = self.response_width if config.agent.function else response
        mean_response = min(given.mean_response or response, longest)
        shape = tuple(self.inputs.response_shape or LOG_NORMAL)
        return Lengths(mean_prompt, mean_response, prompt, longest, shape)

    def _lengths(self) -> Lengths:
        """The expected lengths, corrected by the data and by the run so far."""
        lengths = self.expected_lengths
        train = self.inputs.train_data
        if train is None:
            return lengths
        summaries = [train, *self.inputs.data.values()]
        max_prompt = max(summary.max_prompt for summary in summaries)
        longest = max(1, *(summary.max_response for summary in summaries))
        mean_prompt, mean_given = train.mean_lengths(self.config.data.weights)
        if self.graph.generates:
            if self.config.tools.environment or self.config.agent.function:  # These write the prompt.
                observed = self._tool_load().prompt_tokens
                mean_prompt = min(observed or mean_prompt, lengths.max_prompt)
                max_prompt = lengths.max_prompt
            longest = max(longest, self.response_width)
            mean_response = min(self.inputs.measured_response or lengths.mean_response, longest)
        else:
            # The longest prompt and response may come from different rows, and together exceed the context.
            max_prompt = min(max_prompt, self.config.context_length - longest)
            mean_response = max(1.0, mean_given)
        shape = tuple(self.inputs.measured_shape or lengths.response_shape)
        return Lengths(mean_prompt, mean_response, max_prompt, longest, shape)

    @property
    def knows_lengths(self) -> bool:
        """Whether the responses' lengths are known. If not, every response is priced at its limit."""
        config = self.config
        are_fixed = not self.graph.generates or config.data.synthetic or config.generation.ignore_eos
        return bool(are_fixed or config.lengths.mean_response or self.inputs.measured_response)

    @property
    def new_tokens(self) -> int:
        return self.config.generation.max_new_tokens or 0

    @property
    def response_width(self) -> int:
        """The most tokens in a response, with all that it did not sample."""
        return self.config.episode_tokens if self.config.agent.function else self.new_tokens

    @property
    def overlong_tokens(self) -> int:
        tokens = self.config.algorithm.overlong_tokens
        return self.new_tokens // 5 if tokens is None else tokens

    @property
    def iterations(self) -> int:
        if self.config.iterations:
            return self.config.iterations
        rows_left = self._rows_in_epochs - self.period.trained_rows
        return self.period.iteration + -(-rows_left // self.config.batch_size)

    @property
    def score_weights(self) -> dict[str, float]:
        """The weight of each named score in the reward. A model's score has a name only beside others."""
        reward = self.config.reward
        names = distinct_names(list(map(name_of, reward.function or [])))
        weights = dict(zip(names, reward.weights or [1.0] * len(names)))
        if self.config.episodes_give_rewards:
            weights[self.config.episode_reward_name] = 1.0
        if weights and self.models["reward"].parameters and reward.model_weight:
            weights[MODEL_SCORE] = reward.model_weight
        return weights

    @property
    def period(self) -> Period:
        return self.inputs.periods[-1] if self.inputs.periods else Period()

    def go_on_from(self, manifest: Manifest, *, store: bool) -> None:
        """Moves periods back to the checkpoint that was loaded, if a later checkpoint is damaged or gone."""
        if self.period.iteration > manifest.iteration:
            self.inputs.periods = with_new_period(
                self.inputs.periods, self.config, {}, manifest.iteration, manifest
            )
            if store:
                self.save_inputs()

    def updates_before(self, iteration: int, minibatches: int) -> int:
        """A train call's updates in all earlier iterations. The learning rate's schedule counts them."""
        period = self.period
        in_other_periods = period.updates - period.iteration * self.config.algorithm.minibatches
        return max(0, (iteration - 1) * minibatches + in_other_periods)

    def epochs_after(self, iteration: int) -> float:
        """Counts the rows that were trained on, without those that the rollout queue dropped."""
        trained = self.period.trained_rows_after(iteration, self.config.batch_size)
        return max(0, trained) / self.inputs.data["train"].rows

    @property
    def _rows_in_epochs(self) -> int:
        assert self.inputs.train_data is not None
        return max(1, round((self.config.epochs or 1) * self.inputs.train_data.rows))

    def batch_positions(self, iteration: int) -> range:
        """A batch continues into the next epoch, except for the last batch of a run that trains nothing."""
        size = self.config.batch_size
        start = max(0, self.period.rows_taken_after(iteration - 1, size))
        stop = start + size
        if self.config.iterations is None and not self.graph.trainers:
            stop = min(stop, self._rows_in_epochs)
        return range(start, stop)

    def batch_sizes(self) -> list[int]:
        """The sizes of this run's batches. A single pass or an evaluation may end in a short batch."""
        size = self.config.batch_size
        sizes = {size, len(self.batch_positions(self.iterations))}
        if "eval" in self.inputs.data:
            sizes.add(self.inputs.data["eval"].rows % size or size)
        return sorted(sizes)

    @property
    def usable_share(self) -> float:
        return self.config.cluster.usable_memory or self.workload.device.usable_share

    def memory_limit_bytes(self, profile: Profile | None = None) -> float | None:
        """The memory that a plan may use per device, if the config, login node or profile gives its size."""
        given = (self.config.cluster.device_memory_gb or 0) * 2**30
        total = given or self.inputs.device_memory_bytes or (profile.device_memory_bytes if profile else None)
        return total and min(total * self.usable_share, self.inputs.memory_cap_bytes or math.inf)
