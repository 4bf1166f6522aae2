"""Runs the scheduler's work on one stage of the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.device import step_runner, upload
from real_hpc.core.limits import SAMPLED_ROWS, Paging
from real_hpc.generation.builtin.cached_routes import CachedRoutes
from real_hpc.generation.builtin.kv_cache import KVCache
from real_hpc.generation.builtin.work import Copy, Decode, Prefill
from real_hpc.generation.sampling import Sampling, sample
from real_hpc.models.layers import Attend
from real_hpc.models.stage import Stage


@dataclass
class Burst:
    """The device tensors of a Decode, whose steps run without waiting for the device. Rows may be padded."""

    work: Decode
    tokens: Tensor
    positions: Tensor
    table: Tensor
    """[rows, pages]: each row's pages."""
    keys: Tensor
    noise_starts: Tensor
    sampled: list[Tensor] = field(default_factory=list)
    """Per step, [rows, (token, log-probability)] in float64, which holds both exactly."""

    def advance(self, sampled: Tensor) -> None:
        self.sampled.append(sampled)
        if not self.complete:
            self.tokens = sampled[:, 0].long()
            self.positions = self.positions + 1

    @property
    def next_prefill(self) -> Prefill | None:
        return None if self.sampled else self.work.prefill

    @property
    def next_rows(self) -> int:
        return len(self.tokens) + (self.next_prefill.tokens if self.next_prefill else 0)

    @property
    def complete(self) -> bool:
        return len(self.sampled) == self.work.steps

    def result(self) -> tuple[list[list[int]], list[list[float]]]:
        """Tokens and log-probabilities [sequences, steps]. This waits for the device."""
        tokens, logprobs = torch.stack(self.sampled, 1).cpu()[: len(self.work.sequences)].unbind(2)
        return tokens.long().tolist(), logprobs.tolist()


class Runner:
    def __init__(
        self,
        stage: Stage,
        settings: Sampling,
        paging: Paging,
        pages: int,
        row_pages: int,
        most_rows: int,
        reports_routes: bool = False,
    ) -> None:
        """`row_pages` is the most pages that one sequence can hold."""
        self._stage = stage
        self._settings = settings
        self._paging = paging
        self._row_pages = row_pages
        # Padding rows write to one page past the pool.
        self.cache = KVCache(stage, pages + 1, paging.page_tokens)
        self._routes = CachedRoutes(stage, pages + 1, paging.page_tokens) if reports_routes else None
        self._spare_page = pages
        self._run_step = step_runner(stage.device, stage.group, paging.bucket(most_rows))

    def copy(self, work: Copy) -> None:
        self.cache.copy(work)
        if self._routes:
            self._routes.copy(work)

    def _forward(self, x: Tensor, positions: Tensor, attend: Attend, slots: Callable[[], Tensor]) -> Tensor:
        """Runs the stage. `slots` gives the tokens' places in the cache, where their routes are kept."""
        if self._routes is None:
            return self._stage(x, positions, attend)
        chosen: list[Tensor] = []

        def keep(layer: int, choices: Tensor) -> Tensor:
            chosen.append(choices)
            return choices

        x = self._stage(x, positions, attend, routing=keep)
        self._routes.write(slots(), chosen)
        return x

    def prefill(self, work: Prefill, hidden: Tensor | None) -> Tensor:
        """`hidden` is the previous stage's output, and None on the first stage."""
        positions = self._positions(work)
        x = self._stage.embed(self._tokens(work), positions) if hidden is None else hidden
        cache = self.cache
        return self._forward(x, positions, cache.prefill(work.spans), lambda: cache.prefill_slots(work.spans))

    def _positions(self, work: Prefill) -> Tensor:
        positions = [torch.arange(at.start, at.stop) for _, at in work.spans]
        return upload(torch.cat(positions), self._stage.device)

    def _tokens(self, work: Prefill) -> Tensor:
        tokens = [token for sequence, at in work.spans for token in sequence.tokens[at.start : at.stop]]
        return upload(torch.tensor(tokens), self._stage.device)

    def start(self, work: Decode) -> Burst:
        rows = self._paging.bucket(len(work.sequences))
        table = np.full((rows, self._row_pages), self._spare_page, dtype=np.int32)
        columns = np.zeros((4, rows), dtype=np.int64)
        for row, sequence in enumerate(work.sequences):
            table[row, : len(sequence.pages)] = sequence.pages
            position = len(sequence.tokens) - 1
            columns[:, row] = sequence.tokens[-1], position, sequence.noise_key, sequence.noise_start
        tokens, positions, keys, noise_starts = upload(torch.from_numpy(columns), self._stage.device)
        pages = upload(torch.from_numpy(table), self._stage.device)
        return Burst(work, tokens, positions, pages, keys, noise_starts)

    def decode(self, burst: Burst, hidden: Tensor | None) -> Tensor:
        """Runs one step. Returns the samples on the last stage, and the hidden states on the others."""
        if burst.next_prefill:
            return self._step_with_prefill(burst, burst.next_prefill, hidden)
        x = burst.tokens if hidden is None else hidden
        return self._run_step(self._step, x, burst.positions, burst.table, burst.keys, burst.noise_starts)

    def result(self, burst: Burst) -> tuple[list[list[int]], list[list[float]], list[np.ndarray]]:
        """The burst's result, and each sequence's new routes if the engine reports any."""
        read_routes = self._routes.start_reading(burst.work) if self._routes else list
        tokens, logprobs = burst.result()
        return tokens, logprobs, read_routes()

    def _step(
        self, x: Tensor, positions: Tensor, table: Tensor, keys: Tensor, noise_starts: Tensor
    ) -> Tensor:
        stage = self._stage
        if stage.first:
            x = stage.embed(x, positions)
        cache = self.cache
        x = self._forward(
            x, positions, cache.decode(table, positions), lambda: cache.decode_slots(table, positions)
        )
        return self._samples(x, positions, keys, noise_starts) if stage.last else x

    def _step_with_prefill(self, burst: Burst, work: Prefill, hidden: Tensor | None) -> Tensor:
        """The prefill's tokens come first. Their number varies, so this pass is never a CUDA graph."""
        stage = self._stage
        positions = torch.cat([self._positions(work), burst.positions])
        x = hidden
        if x is None:
            x = stage.embed(torch.cat([self._tokens(work), burst.tokens]), positions)
        cache = self.cache

        def slots() -> Tensor:
            return torch.cat(
                [cache.prefill_slots(work.spans), cache.decode_slots(burst.table, burst.positions)]
            )

        x = self._forward(x, positions, cache.prefill_and_decode(work, burst.table, burst.positions), slots)
        if not stage.last:
            return x
        return self._samples(x[work.tokens :], burst.positions, burst.keys, burst.noise_starts)

    def _samples(self, x: Tensor, positions: Tensor, keys: Tensor, noise_starts: Tensor) -> Tensor:
        parts = (each.split(SAMPLED_ROWS) for each in (x, keys, positions + 1 - noise_starts))
        return torch.cat([self._sample(*part) for part in zip(*parts)])

    def _sample(self, x: Tensor, keys: Tensor, response_positions: Tensor) -> Tensor:
        tokens, logprobs = sample(self._stage.logits(x), keys, response_positions, self._settings)
        return torch.stack([tokens.double(), logprobs.double()], 1)
