"""One micro-batch of generation on one stage: a prefill, then a token a step.

Every stage sees the sampled tokens, so all stages drop the same finished rows at the same step.
A decode step reads fixed buffers and never waits for the device, so CUDA can capture it.
"""

import torch
from torch import Tensor

from real_hpc.backend.capture import StepRunner, decode_granularity
from real_hpc.backend.decode_attention import Sight
from real_hpc.engine.kv_cache import KVCache
from real_hpc.generation.sampling import Sampling, sample
from real_hpc.models.stage import Stage
from real_hpc.shapes import PREFILL_TOKENS, SAMPLED_ROWS


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Decoder:
    def __init__(self, stage: Stage, prompt: Tensor, keys: Tensor, settings: Sampling) -> None:
        """`prompt` [prompts, tokens] and `keys` [prompts, responses] are on the host."""
        self._stage, self._settings, self._prompt = stage, settings, prompt
        device = stage.device
        self._granularity = decode_granularity(device)
        self._runner = StepRunner(device, stage.group)
        lengths = (prompt >= 0).sum(1)
        self._lengths: list[int] = lengths.tolist()
        self._responses, self._prompt_columns = keys.shape[1], max(self._lengths)
        self._stop_tokens = torch.tensor(settings.stop_tokens, dtype=torch.long, device=device)
        self.rows, self.step, self.finished = keys.numel(), 0, False
        # A multiple of 16 keeps the mask aligned for CUDA's attention kernel.
        self._cache = KVCache(stage, self.rows, _round_up(self._prompt_columns + settings.max_new_tokens, 16))

        # By row. Live rows are kept in front, and `_origins` says whose each is.
        self._origins = torch.arange(self.rows, device=device)
        self._keys = keys.flatten().to(device, copy=True)
        self._first_columns = (self._prompt_columns - lengths).repeat_interleave(self._responses).to(device)
        self._tokens = torch.zeros(self.rows, dtype=torch.long, device=device)
        self._done = torch.zeros(self.rows, dtype=torch.bool, device=device)
        self._hidden = self._new_hidden(self.rows)
        self._prompt_hidden = self._new_hidden(0)
        self._position = torch.zeros(1, dtype=torch.long, device=device)

        # By origin, and filled on the last stage only.
        self.response = torch.full((self.rows, settings.max_new_tokens), -1, device=device)
        self.logprobs = torch.zeros(self.rows, settings.max_new_tokens, device=device)

    def _new_hidden(self, rows: int) -> Tensor:
        return torch.zeros(rows, self._stage.shape.hidden, device=self._stage.device, dtype=self._stage.dtype)

    def inbox(self) -> list[Tensor]:
        """Where the previous stage's message for the next step goes."""
        if self.step > 0:
            tokens = self._tokens[: self.rows]
            return [tokens] if self._stage.first else [tokens, self._hidden[: self.rows]]
        if self._stage.first:
            return []
        self._prompt_hidden = self._new_hidden(sum(self._lengths))
        return [self._prompt_hidden]

    def advance(self) -> list[Tensor]:
        """Run one step, and return the message for the next stage."""
        if self.step == 0:
            outputs, message = self._prefill(), []
        else:
            tokens = self._tokens[: self.rows]
            self._done[: self.rows] |= (tokens[:, None] == self._stop_tokens).any(1)
            span = min(
                _round_up(self._prompt_columns + self.step, self._granularity.columns), self._cache.columns
            )
            outputs = self._runner.run(lambda: self.decode(span), (self.rows, span))
            message = [tokens.clone()]
        if self._stage.last:
            self._record(*outputs)
        self.step += 1
        self._position += 1
        self.finished = self.step == self._settings.max_new_tokens
        if self._settings.stop_tokens and self.step % self._granularity.steps_between_checks == 0:
            self._drop_finished_rows()
        if self._stage.last:
            return [] if self.finished else [self._tokens[: self.rows]]
        return [*message, *outputs]

    def _prefill(self) -> tuple[Tensor, ...]:
        """Run the prompts, a bounded number of tokens at a time."""
        stage, outputs, offset = self._stage, [], 0
        chunk = max(1, PREFILL_TOKENS // self._prompt_columns)
        for start in range(0, len(self._lengths), chunk):
            prompt, lengths = self._prompt[start : start + chunk], self._lengths[start : start + chunk]
            positions = (prompt >= 0).nonzero()[:, 1].to(stage.device)
            if stage.first:
                x = stage.embed(prompt[prompt >= 0].to(stage.device), positions)
            else:
                x = self._prompt_hidden[offset : offset + len(positions)]
            x = stage(
                x, positions, self._cache.prefill(lengths, start, self._responses, self._prompt_columns)
            )
            outputs.append(x[torch.tensor(lengths).cumsum(0).to(stage.device) - 1] if stage.last else x)
            offset += len(positions)
        self._prompt_hidden = self._new_hidden(0)
        x = torch.cat(outputs)
        return self._sample(x.repeat_interleave(self._responses, dim=0)) if stage.last else (x,)

    def decode(self, span: int) -> tuple[Tensor, ...]:
        stage, rows = self._stage, self.rows
        column = self._position + (self._prompt_columns - 1)
        first_columns = self._first_columns[:rows]
        positions = column - first_columns
        x = stage.embed(self._tokens[:rows], positions) if stage.first else self._hidden[:rows]
        prompts = self._origins[:rows] // self._responses
        sight = Sight(first_columns, column, span, prompts, self._prompt_columns)
        x = stage(x, positions, self._cache.decode(sight))
        return self._sample(x) if stage.last else (x,)

    def _sample(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = [
            sample(self._stage.logits(hidden), keys, self._position, self._settings)
            for hidden, keys in zip(x.split(SAMPLED_ROWS), self._keys[: len(x)].split(SAMPLED_ROWS))
        ]
        return tuple(torch.cat(column) for column in zip(*parts))

    def _record(self, tokens: Tensor, logprobs: Tensor) -> None:
        origins, done = self._origins[: self.rows], self._done[: self.rows]
        self.response[origins, self.step] = tokens.masked_fill(done, -1)
        self.logprobs[origins, self.step] = logprobs.masked_fill(done, 0)
        self._tokens[: self.rows] = tokens

    def _drop_finished_rows(self) -> None:
        done = self._done[: self.rows].cpu()
        live = int((~done).sum())
        self.finished |= live == 0
        if self.finished or _round_up(live, self._granularity.rows) >= self.rows:
            return
        holes = done[:live].nonzero()[:, 0].to(self._stage.device)
        movers = ((~done[live:]).nonzero()[:, 0] + live).to(self._stage.device)
        self._cache.move_rows(movers, holes)
        for values in (self._origins, self._keys, self._first_columns, self._tokens, self._done):
            values[holes], values[movers] = values[movers], values[holes]
        self.rows = _round_up(live, self._granularity.rows)
