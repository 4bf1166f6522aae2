"""Checks and tokenizes a data set once, into the file that ranks read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from real_hpc.config import DataConfig
from real_hpc.data.examples import BadRow, Example, ExampleReader
from real_hpc.data.readers.sources import read_rows, row_place
from real_hpc.data.readers.text import MAX_ROW_CHARACTERS, row_too_long
from real_hpc.data.store import SCHEMA, Row
from real_hpc.data.tokenizing import encode, render_example, split_ids
from real_hpc.errors import UserError, warn
from real_hpc.lengths import Distribution, Lengths
from real_hpc.stored import key

CHUNK_ROWS, CHUNK_CHARACTERS = 2048, 2**21


@dataclass(frozen=True)
class Limits:
    prompt_tokens: int
    total_tokens: int
    vocab: int


@dataclass
class Summary:
    """What was stored. The planner takes its lengths from here."""

    source: str = key("source")
    rows: int = key("rows", 0)
    dropped: int = key("dropped", 0)
    prompt_tokens: int = key("prompt_tokens", 0)
    response_tokens: float = key("response_tokens", 0.0)
    """Summed over rows. A pair counts as the mean of its two lengths."""
    max_prompt: int = key("max_prompt", 0)
    max_response: int = key("max_response", 0)
    columns: list[str] = key("columns", list)
    chat: bool = key("chat", False)
    sha256: str | None = key("sha256", None)

    def all_cells(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A row's cells, with None in each column that only other rows have."""
        return dict.fromkeys(self.columns) | cells

    def place(self, row: Row) -> str:
        return row_place(self.source, row.number)

    def add(self, prompt: list[int], responses: list[list[int]]) -> None:
        self.rows += 1
        self.prompt_tokens += len(prompt)
        self.max_prompt = max(self.max_prompt, len(prompt))
        if responses:
            self.response_tokens += sum(map(len, responses)) / len(responses)
            self.max_response = max(self.max_response, *map(len, responses))


_Rendered = tuple[int, Example, list[tuple[str, bool]], str]


def _rendered_chunks(
    summary: Summary, split: str, settings: DataConfig, kind: str, tokenizer: Any
) -> Iterator[list[_Rendered]]:
    reader, source = ExampleReader(settings, kind), summary.source
    chunk: list[_Rendered] = []
    characters = 0
    columns: dict[str, None] = {}
    for number, row in read_rows(source, split, settings, reader.header_names):
        try:
            example = reader.read(row)
            texts = render_example(tokenizer, example)
        except BadRow as error:
            raise UserError(f"{row_place(source, number)}: {error}") from None
        if len(texts[-1][0]) > MAX_ROW_CHARACTERS:
            raise row_too_long(source, number)
        cells = row if isinstance(row, dict) and kind == "prompt" else {}
        columns |= dict.fromkeys(cells)
        summary.chat |= isinstance(example.prompt, list)
        stored = json.dumps(
            {"prompt": example.prompt, "given": reader.as_given(row, example), "cells": cells}, default=str
        )
        chunk.append((number, example, texts, stored))
        characters += len(stored) + len(texts[-1][0])
        if len(chunk) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    summary.columns = list(columns)
    if chunk:
        yield chunk


def _length_problem(prompt: list[int], responses: list[list[int]], limits: Limits) -> str | None:
    if len(prompt) > limits.prompt_tokens and limits.prompt_tokens < limits.total_tokens:
        return f"the prompt has {len(prompt)} tokens, over max_prompt_length={limits.prompt_tokens}"
    total = len(prompt) + max(map(len, responses), default=0)
    return (
        f"the row has {total} tokens, over context_length={limits.total_tokens}"
        if total > limits.total_tokens
        else None
    )


def prepare(
    source: str, split: str, settings: DataConfig, kind: str, tokenizer: Any, limits: Limits, target: Path
) -> Summary:
    summary = Summary(source)
    with pa.ipc.new_file(target, SCHEMA) as writer:
        for chunk in _rendered_chunks(summary, split, settings, kind, tokenizer):
            ids = iter(encode(tokenizer, [text for _, _, texts, _ in chunk for text in texts]))
            kept = []
            for number, example, texts, stored in chunk:
                prompt, responses = split_ids(tokenizer, example, [next(ids) for _ in texts])
                problem = _length_problem(prompt, responses, limits)
                if problem and settings.overlong == "drop":
                    summary.dropped += 1
                    continue
                if problem:
                    problem += "; raise the limit, or set data.overlong=drop"
                elif not prompt:
                    problem = "the prompt has no tokens"
                elif max(map(max, (prompt, *responses))) >= limits.vocab:
                    problem = f"the tokenizer gives an id outside the model's {limits.vocab} tokens"
                if problem:
                    raise UserError(f"{row_place(source, number)}: {problem}")
                summary.add(prompt, responses)
                kept.append((prompt, responses, number, stored))
            if kept:
                writer.write_batch(pa.record_batch(list(map(list, zip(*kept))), schema=SCHEMA))
    if not summary.rows:
        raise UserError(
            f"{source} has no rows"
            + (f" within the length limits; {summary.dropped} are longer" if summary.dropped else "")
        )
    if summary.dropped:
        warn(f"{source}: dropped {summary.dropped} of {summary.rows + summary.dropped} rows as too long")
    return summary


def synthesize(rows: int, responses: int, lengths: Lengths, vocab: int, seed: int, target: Path) -> Summary:
    """Random prompts, and random given responses, with lengths drawn from the distribution."""
    summary, random = Summary("synthetic"), np.random.default_rng(seed)
    prompts, sizes = Distribution(lengths.mean_prompt, lengths.max_prompt), np.random.RandomState(seed)
    stored = json.dumps({"prompt": "", "given": "", "cells": {}})
    with pa.ipc.new_file(target, SCHEMA) as writer:
        for number in range(rows):
            prompt = random.integers(vocab, size=prompts.draw(sizes, 1)).tolist()
            full = random.integers(vocab, size=(responses, lengths.max_response)).tolist()
            given = [ids[:length] for ids, length in zip(full, lengths.responses.draw(sizes, responses))]
            summary.add(prompt, given)
            writer.write_batch(pa.record_batch([[prompt], [given], [number + 1], [stored]], schema=SCHEMA))
    return summary
