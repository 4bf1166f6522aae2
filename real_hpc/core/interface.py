"""What an algorithm's interface functions are given. See docs/algorithms.md.

Every tensor's first dimension is this replica's share of the batch's prompts, which may be empty.
Token ids are padded on the right with -1. Other per-token values are padded with 0.
With tools, those values are also 0 at the tokens that the model did not sample.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from real_hpc.core.config import Config

if TYPE_CHECKING:
    from torch import Tensor

Batch = dict[str, "Tensor"]
Loss = Callable[["Tensor", Batch], Batch]
"""Maps the model's output and the data for some prompts to named sums. One sum must be named "loss"."""


class Model(Protocol):
    def generate(self, prompt: Tensor, *, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """Returns token ids and their log-probabilities, both [prompts, responses, tokens]."""

    def infer(
        self, prompt: Tensor, response: Tensor, *, mark_unscored: bool = False, skip: Tensor | None = None
    ) -> Tensor:
        """Returns log-probabilities or values [prompts, responses, tokens], or scores [prompts, responses].

        A response that no reward function scored gets its group's mean, or NaN with `mark_unscored`.
        A response that `skip` [prompts, responses] marks is not computed, and gets 0.
        """

    def train(
        self,
        prompt: Tensor,
        response: Tensor,
        loss: Loss,
        data: Batch,
        count: Tensor,
        *,
        entropy: bool = False,
        skip: Tensor | None = None,
    ) -> dict[str, float]:
        """Updates the model once per minibatch, and returns the mean of each of the loss's sums.

        `count` [prompts] is the number of terms that each prompt adds to the sums. A minibatch's
        sums are divided by its count over all replicas. With `entropy`, the loss also gets each
        token's entropy as `data["entropy"]`, and may differentiate it.

        A response that `skip` [prompts, responses] marks is not computed. The loss either does not
        get it, or gets 0 for it, and must then add nothing for it.
        """


class Context(Protocol):
    config: Config
    iteration: int
    minibatch: int
    """While a loss is being computed, the number of its minibatch, from 0."""
    first_row: int
    """Where this replica's share starts in the batch. Row i is in minibatch i % minibatches."""
    state: dict[str, Any]
    """JSON values that this call keeps between iterations. They are saved in checkpoints."""

    def mean(self, values: Tensor) -> float:
        """The mean over the whole batch, across all replicas."""

    def log(self, **metrics: float) -> None:
        """Adds values to this iteration's line of metrics.jsonl."""
