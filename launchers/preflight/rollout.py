"""Checks that an algorithm can use the rollout queue."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from real_hpc.core.errors import warn
from real_hpc.experiment import Experiment
from real_hpc.rollout.queue import CannotSampleAhead, check_request_ahead


def check_rollout(experiment: Experiment) -> None:
    if experiment.workload.rollout is None:
        return
    config = experiment.config
    settings = experiment.config.rollout
    if settings.round_tokens and settings.round_tokens >= experiment.new_tokens:
        warn(f"rollout.round_tokens interrupts nothing: responses end at {experiment.new_tokens} tokens")
    if settings.drop_equal_rewards and not config.iterations:
        warn(
            "epochs counts the groups that are trained on, so dropping groups takes more passes over the data"
        )
    if config.algorithm.file:
        _try_sampling_call(experiment)
        if settings.correct_stale_tokens:
            warn(
                "your algorithm gets tokens from older weights, and its own loss must correct for that; "
                "rollout.correct_stale_tokens=false turns this warning off"
            )


@dataclass
class _TrialModel:
    """Stands in for a model. It refuses what the run would refuse, and returns one made-up group."""

    call: str
    response: Tensor
    uses: int = 0

    def generate(self, prompt: Tensor, *, greedy: bool = False) -> tuple[Tensor, Tensor]:
        differs = prompt.tolist() != [[0]]
        check_request_ahead(self.call, earlier_uses=self.uses, greedy=greedy, has_own_prompts=differs)
        self.uses += 1
        return self.response.long(), self.response

    def infer(self, *arguments: Any, **options: Any) -> NoReturn:
        raise CannotSampleAhead(self.call, "calls model.infer")

    def train(self, *arguments: Any, **options: Any) -> NoReturn:
        raise CannotSampleAhead(self.call, "calls model.train")


def _try_sampling_call(experiment: Experiment) -> None:
    """Runs the sampling call on a made-up group. That group may cause other errors, so those are ignored."""
    call = experiment.graph.calls[experiment.workload.queued_calls[0]]
    context = SimpleNamespace(config=experiment.config, iteration=1, first_row=0, state={})
    context.mean = lambda values: values.float().mean().item()
    context.log = lambda **metrics: None
    model = _TrialModel(call.name, torch.zeros(1, call.responses, experiment.response_width))
    try:
        call.interface(model, {"prompt": torch.tensor([[0]])}, context)
    except CannotSampleAhead:
        raise
    except Exception:
        return
    if not model.uses:
        raise CannotSampleAhead(call.name, "does not generate")
