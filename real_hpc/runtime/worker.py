"""A rank's model worker. It runs its own steps of the master's orders, one at a time and in order."""

import copy
import functools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import open_links
from real_hpc.backend.device import peak_memory_bytes, release_cached_memory, synchronize
from real_hpc.checkpoints.model_readers import unchanged_source
from real_hpc.checkpoints.queue_files import restore_queue
from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.checkpoints.saving import Saver
from real_hpc.core.errors import UserError
from real_hpc.core.graph import ADVANTAGES_KEY, LOSS_MASK_KEY, MASK_KEY, TRUNCATED_KEY, trajectories_key
from real_hpc.core.identity import RankIdentity
from real_hpc.core.interface import Batch
from real_hpc.core.manifest import Manifest
from real_hpc.core.trajectory import Group, read_groups
from real_hpc.data.store import Row, RowStore, padded
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.metrics.batch import RecordedBatch, all_rewards, recording_call, truncated_responses
from real_hpc.metrics.samples import write_samples
from real_hpc.metrics.totals import StepResult
from real_hpc.parallel.groups import GroupFactory, ProcessGroups
from real_hpc.parallel.row_transfer import move_rows, move_words, row_routes
from real_hpc.planning.plans.compiler import Part
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.steps import Step, iteration_steps, loading_steps
from real_hpc.rollout.agents.user_agent import agent_pool
from real_hpc.rollout.batch import BatchTrajectories
from real_hpc.rollout.driver import Driver
from real_hpc.rollout.early_scoring import EarlySender, scoring_calls
from real_hpc.rollout.episodes import Player
from real_hpc.rollout.queue import saved_queue
from real_hpc.rollout.replicas import Replicas
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.scoring import Scorer
from real_hpc.rollout.store import GroupStore
from real_hpc.rollout.tools.chat_format import ChatFormat
from real_hpc.rollout.tools.dialogue import Dialogue
from real_hpc.rollout.tools.toolbox import Toolbox
from real_hpc.runtime.advantages import advantages_of_batch
from real_hpc.runtime.call import CallContext, RunningCall, check_state_survives_a_restart
from real_hpc.runtime.control import NO_TIMEOUT
from real_hpc.runtime.engines import Engines
from real_hpc.runtime.hosted import ShardedModel, host_model
from real_hpc.runtime.messages import Channel, LastOrder, Order, Report
from real_hpc.runtime.post import TcpPost


@dataclass
class RoundData:
    """A rank's data of one round: what its calls have produced and been sent, and what the rows add."""

    experiment: Experiment
    plan: Plan
    device: torch.device
    # Outputs and groups are keyed by the call that produced them, and `_received` by the call that reads it.
    _outputs: dict[str, Batch] = field(default_factory=dict, init=False)
    _groups_by_row: dict[str, list[list[Group]]] = field(default_factory=dict, init=False)
    _received: dict[str, Batch] = field(default_factory=dict, init=False)

    def keep(self, name: str, outputs: Batch, trajectories: BatchTrajectories) -> Batch:
        self._outputs[name] = {key: value.to(self.device) for key, value in outputs.items()}
        self._groups_by_row[name] = trajectories.groups_of(name)
        return self._outputs[name]

    def move(self, name: str, source: str, batch_size: int) -> None:
        keys = self.experiment.graph.parents[name][source]
        layouts = self.plan[source].layout, self.plan[name].layout
        node_size = self.experiment.workload.node_size
        received = self._received.setdefault(name, {})
        if tensors := [key for key in keys if key != trajectories_key(source)]:
            outputs = self._outputs.get(source, {})
            received |= move_rows(outputs, tensors, *layouts, batch_size, node_size, self.device)
        if trajectories_key(source) in keys:
            rows = self._groups_by_row.get(source, [])
            if source not in self.experiment.graph.route_sources[name]:
                rows = [[group.without_routes() for group in groups] for groups in rows]
            words = [[part for group in groups for part in group.to_words()] for groups in rows]
            received[trajectories_key(source)] = move_words(
                words, *layouts, batch_size, node_size, self.device
            )

    def inputs(self, name: str, rows: list[Row], trajectories: BatchTrajectories) -> Batch:
        """A call's batch. The groups that the call was sent are added to `trajectories`."""
        graph = self.experiment.graph
        batch = self._received.pop(name, {})
        for source in graph.trajectory_sources[name]:
            words = batch.pop(trajectories_key(source), None)
            if words is not None:
                trajectories.add(read_groups(words.numpy()))
            else:
                trajectories.add(group for groups in self._groups_by_row[source] for group in groups)
        for key in graph.calls[name].inputs:
            if key not in batch and key in graph.producers:
                # A transfer would copy too. A call that edits its input must not affect other calls.
                batch[key] = self._outputs[graph.producers[key]][key].clone()
            elif key not in batch and key not in (LOSS_MASK_KEY, TRUNCATED_KEY):
                batch[key] = self._of_rows(key, rows)
        if LOSS_MASK_KEY in graph.calls[name].inputs and LOSS_MASK_KEY not in batch:
            batch[LOSS_MASK_KEY] = trajectories.loss_mask(batch["response"])
        if TRUNCATED_KEY in graph.calls[name].inputs:
            batch[TRUNCATED_KEY] = truncated_responses(self.experiment, trajectories, batch["response"])
        return {key: value.to(self.device) for key, value in batch.items()}

    def _of_rows(self, key: str, rows: list[Row]) -> Tensor:
        summaries = self.experiment.inputs.data.values()
        if key == "prompt":
            return padded([row.prompt_ids for row in rows], max(each.max_prompt for each in summaries))
        width = max(each.max_response for each in summaries)
        if key == MASK_KEY:
            return padded([row.mask or [True] * len(row.response_ids[0]) for row in rows], width)[:, None] > 0
        responses = padded([ids for row in rows for ids in row.response_ids], width)
        return responses.view(len(rows), 2 if key == "pair" else 1, width)


class Worker:
    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        identity: RankIdentity,
        device: torch.device,
        checkpoint: Checkpoint | None,
        spare_host_bytes: float = 0.0,
        on_save_error: Callable[[BaseException], Any] = print,
    ) -> None:
        """Opens the plan's connections and loads the models. All ranks call this together."""
        self._experiment = experiment
        self._plan = plan
        self._identity = identity
        self._device = device
        graph = experiment.graph
        config = experiment.config
        factory = GroupFactory(device, NO_TIMEOUT)
        self._models = {name: host_model(name, experiment, plan, factory, device) for name in graph.models}
        sharded = {name: model for name, model in self._models.items() if isinstance(model, ShardedModel)}
        self._engines = Engines(experiment, plan, identity, sharded, device)
        seeds = {"train": config.seed if config.data.shuffle else None, "eval": None}
        self._stores = {
            split: RowStore(experiment.rows_file(split), seeds[split]) for split in experiment.inputs.data
        }
        scored = "reward" in self._models and "reward" not in graph.trainers
        self._scorer = Scorer(experiment, self._models["reward"], self._stores, device) if scored else None
        self._player = self._new_player()
        for step in iteration_steps(experiment.workload, plan):
            if step.involves(identity.rank, plan):
                self._open_connections(step)
        for step in loading_steps(experiment.workload, plan):
            if step.involves(identity.rank, plan):
                self.take(step, Round(0), checkpoint)
        senders = self._early_senders()
        self._drivers = {
            name: Driver(
                experiment,
                name,
                Replicas(ranks, device, plan[name].keep_groups),
                functools.partial(self._engines.of, name),
                self._player if ranks.place.leads_replica else None,
                self._stores,
                senders.get(name) if ranks.place.leads_replica else None,
            )
            for name, ranks in self._generating_ranks().items()
        }
        queue_to_save = self._restore_queue(checkpoint)
        trained = [model for model in sharded.values() if model.optimizer]
        self.saver = Saver(identity, trained, device, spare_host_bytes, on_save_error, queue_to_save)
        saved = checkpoint.manifest if checkpoint else Manifest()
        self._states: dict[str, dict[str, Any]] = {
            name: experiment.period.kept_state(saved.states.get(name, {}), saved.iteration)
            for name in graph.calls
        }
        self._recording_call = recording_call(graph)
        self._data = RoundData(experiment, plan, device)

    def _generating_ranks(self) -> dict[str, ProcessGroups]:
        """The process groups of each generate call in which this rank takes part."""
        return {
            name: self._models[call.model].groups[self._plan[name].layout]
            for name, call in self._experiment.graph.calls.items()
            if call.kind == "generate" and self._identity.rank in self._plan[name].layout.ranks
        }

    def _early_senders(self) -> dict[str, EarlySender]:
        experiment = self._experiment
        scorers = scoring_calls(experiment)
        if not scorers:
            return {}
        functions = self._scorer.functions if self._scorer else None
        post = TcpPost(self._identity, self._device, functions.early.receive if functions else None)
        queued = experiment.workload.queued_calls
        has_rounds = bool(experiment.config.rollout.round_tokens)
        return {
            name: EarlySender(name, name in queued, has_rounds, self._plan[scorer].layout, post)
            for name, scorer in scorers.items()
        }

    def _new_player(self) -> Player | None:
        experiment = self._experiment
        config = experiment.config
        leads_a_replica = any(ranks.place.leads_replica for ranks in self._generating_ranks().values())
        if not (config.has_episodes and leads_a_replica):
            return None
        # The processes start while the tokenizer loads.
        processes = agent_pool(config.agent) if config.agent.function else Toolbox(config.tools)
        chat = ChatFormat(load_tokenizer(experiment.folder.tokenizer()), experiment.inputs.stop_tokens)
        if isinstance(processes, Toolbox):
            return Dialogue(config, processes, chat)
        from real_hpc.rollout.agents.host import Host  # Other runs need not import the HTTP library.

        return Host(config, processes, chat)

    def _restore_queue(self, checkpoint: Checkpoint | None) -> GroupStore | None:
        """Restores this replica's queued groups. Returns their store on the rank that has to save it."""
        queued = self._experiment.workload.queued_calls
        if not queued or queued[0] not in self._drivers:
            return None
        driver = self._drivers[queued[0]]
        if checkpoint and (queue := saved_queue(self._experiment, checkpoint.manifest)):
            paths = [checkpoint.path / name for name in queue.files]
            restore_queue(driver, paths, self._experiment.config)
        return driver.store if driver.store.ranks.place.leads_replica else None

    def serve(self, channel: Channel, announce: Callable[[str, int], None]) -> LastOrder:
        """Works until the master's last order, and returns that order.

        `announce` is told what the rank is doing, and the last iteration that ends before that work.
        """
        rank = self._identity.rank
        while isinstance(order := channel.next_order(), Order):
            current = order.round
            for number, step in enumerate(order.steps, order.first_number):
                if step.involves(rank, self._plan):
                    trains = current.split == "train" and step.kind != "save"
                    done = current.iteration - 1 if trains else current.iteration
                    announce(f"{step.label}, iteration {current.iteration}", done)
                    start = time.time()
                    result = self.take(step, current)
                    if rank == self._plan[step.call].layout.first_rank:
                        synchronize(self._device)
                        result.start = start
                        result.end = time.time()
                        channel.report(Report(number, result))
            self.forget_round()
            announce("the wait for orders", 0)
        for processes in (self._scorer, self._player, self._engines):
            if processes:
                processes.close()
        return order

    def forget_round(self) -> None:
        self._data = RoundData(self._experiment, self._plan, self._device)

    def _model_of(self, step: Step) -> Any:
        """The compiler gives a model only the steps that its kind of `HostedModel` supports."""
        return self._models[self._experiment.graph.calls[step.call].model]

    def _open_connections(self, step: Step) -> None:
        """NCCL allocates at a first collective or send. Memory may be full later, so this runs early."""
        workload = self._experiment.workload
        layouts = step.layouts(self._plan)
        model = self._model_of(step)
        match step.kind:
            case "call":
                kind = workload.graph.calls[step.call].kind
                shape = workload.model_of(step.call)
                tied = kind == "train" and shape.tied
                model.groups[layouts[0]].open(self._device, kind, tied=tied, has_experts=shape.has_experts)
            case "reallocate":
                open_links(model.parameter_routes(layouts[0]), None, self._device)
            case "data":
                for size in self._experiment.batch_sizes():
                    routes = row_routes(layouts[1], layouts[0], size, workload.node_size, self._identity.rank)
                    open_links([(sender, receiver) for sender, receiver, _ in routes], None, self._device)
            case _ if step.source is not None:
                raise NotImplementedError(f"the connections of {step.kind}")

    def take(self, step: Step, current: Round, checkpoint: Checkpoint | None = None) -> StepResult:
        """Does this rank's part of a step, and returns the result. The step compiler lists the kinds."""
        model = self._model_of(step)
        layout = self._plan[step.call].layout
        # The listed steps allocate little memory.
        if step.kind not in ("data", "release", "offload", "save", "sleep_engine"):
            release_cached_memory(self._device)
        match step.kind:
            case "call" if current.part == Part.SAMPLING:
                return self._sample_ahead(self._drivers[step.call], current)
            case "call" | "take":
                return self._run_call(step.call, model, current)
            case "data":
                self._data.move(step.call, str(step.source), len(current.positions))
            case "reallocate":
                model.reallocate(layout)
            case "release":
                model.release(layout)
            case "start_engine":
                self._engines.start_vllm(step.call)
            case "update_engine":
                self._engines.update(step.call)
            case "sleep_engine":
                self._engines.of(step.call).sleep()
            case "load":
                with unchanged_source(self._experiment, model.name, checkpoint):
                    model.load(layout, checkpoint)
            case "onload":
                model.onload()
            case "offload":
                model.offload()
            case "save" if step.call == self._experiment.graph.sampling_call:
                self.saver.save_queue(current.iteration)
            case "save":
                self.saver.save(model, current.iteration)
            case _:
                raise NotImplementedError(step.kind)
        return StepResult()

    def _sample_ahead(self, driver: Driver, current: Round) -> StepResult:
        finished = driver.sample_ahead(current)
        means = driver.draft_metrics()
        return StepResult(
            finished=finished,
            metrics={name: float(mean) for name, mean in means.items()},
            counts={name: mean.count for name, mean in means.items()},
            peak_memory_bytes=self._peak_memory(driver.ranks),
        )

    def _run_call(self, name: str, model: Any, current: Round) -> StepResult:
        experiment = self._experiment
        definition = experiment.graph.calls[name]
        ranks = model.groups[self._plan[name].layout]
        positions = current.own_positions(ranks)
        rows = self._stores[current.split].take(positions)
        trajectories = BatchTrajectories(experiment.config, positions, rows)
        batch = self._data.inputs(name, rows, trajectories)
        # The sampling call sees a group for scoring, and again for training. Only the second time counts.
        is_preview = current.part == Part.SCORING and name == experiment.graph.sampling_call
        keeps_state = current.split == "train" and not is_preview
        state = self._states[name] if keeps_state else copy.deepcopy(self._states[name])
        scorer = self._scorer if model.name == "reward" else None
        driver = self._drivers.get(name)
        context = CallContext(
            experiment.config, current.iteration, state, ranks, current.own_rows(ranks).start
        )
        call = RunningCall(
            experiment, definition, self._plan[name], model, scorer, driver, current, trajectories, context
        )
        outputs = self._data.keep(name, call.run(batch), trajectories)
        batch |= outputs
        recorded = RecordedBatch(experiment, current, ranks, batch, trajectories, call.sample_extras)
        is_training_batch = current.split == "train" and current.part != Part.SCORING
        if is_training_batch and name == experiment.graph.producers.get(ADVANTAGES_KEY):
            outputs = outputs | {ADVANTAGES_KEY: advantages_of_batch(recorded, self._stores["train"])}
            batch |= self._data.keep(name, outputs, trajectories)
        if is_preview:
            return StepResult()
        if definition.kind == "train" and current.split == "train":
            model.mark_trained(current.iteration)
        result = StepResult()
        if current.part == Part.SCORING:
            if batch["reward"].shape != (len(rows), definition.responses):
                raise UserError(f"to drop groups, {name}'s `reward` must have one value per response")
            result.rewards = all_rewards(batch["reward"], ranks)
            result.named_scores = recorded.all_named_scores()
        elif name == self._recording_call:
            context.log(**recorded.metrics())
            write_samples(recorded)
            result = recorded.result()
        check_state_survives_a_restart(state, f"{name}'s context.state")
        return msgspec.structs.replace(
            result,
            metrics=context.metrics,
            counts=context.counts,
            state=json.dumps(state) if keeps_state else None,
            applied_updates=call.applied_updates,
            skipped_updates=call.skipped_updates,
            peak_memory_bytes=self._peak_memory(ranks),
        )

    def _peak_memory(self, ranks: ProcessGroups) -> int:
        """The reduction also waits for all ranks, so one rank's report holds for the whole mesh."""
        peak = torch.tensor(peak_memory_bytes(self._device), device=self._device)
        ranks.reduce_over_mesh(peak, dist.ReduceOp.MAX)
        return int(peak)
