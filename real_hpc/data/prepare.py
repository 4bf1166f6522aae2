"""Checks and tokenizes a data set once, into the file that ranks read."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from real_hpc.core.config import DataConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.lengths import Distribution, Lengths
from real_hpc.data.chats import Omission
from real_hpc.data.columns import BadRow, column_key
from real_hpc.data.examples import ExampleReader
from real_hpc.data.readers.sources import read_rows, row_place, sources_of
from real_hpc.data.readers.text import MAX_ROW_CHARACTERS, row_too_long
from real_hpc.data.store import SCHEMA
from real_hpc.data.summary import FileTotals, SourceFile, Summary
from real_hpc.data.tokenizing import ExampleTokenizer, Rendered, Tokens

CHUNK_ROWS = 2048
CHUNK_CHARACTERS = 2**21


@dataclass(frozen=True)
class Limits:
    prompt_tokens: int
    total_tokens: int
    vocab: int


class _Pending(NamedTuple):
    """A row that waits to be tokenized with the rest of its chunk."""

    file: int
    number: int
    rendered: Rendered
    stored: str


def _refuse_omissions(notes: list[str], settings: DataConfig) -> None:
    """A template that the user has chosen may leave things out, with a warning."""
    omission = next((note for note in notes if isinstance(note, Omission)), None)
    if omission and not settings.chat_template:
        raise BadRow(
            f"{omission}; set data.chat_template to one that keeps it, or remove it from the data. "
            "To train without it, name the model's own template file in data.chat_template"
        )


def _rendered_chunks(
    summary: Summary, split: str, settings: DataConfig, kind: str, tokenizer: ExampleTokenizer
) -> Iterator[list[_Pending]]:
    reader = ExampleReader(settings, kind)
    # Each warning is given once, with its first row and the number of rows.
    first_places: dict[str, str] = {}
    note_counts: Counter[str] = Counter()
    chunk: list[_Pending] = []
    characters = 0
    columns: dict[str, None] = {}
    for file, source in enumerate(each.source for each in summary.files):
        number = None
        for number, row in read_rows(source, split, settings, reader.columns):
            try:
                example = reader.read(row)
                rendered = tokenizer.render(example)
                _refuse_omissions(rendered.notes, settings)
            except BadRow as error:
                raise UserError(f"{row_place(source, number)}: {error}") from None
            except RecursionError:
                raise UserError(f"{row_place(source, number)}: the row is nested too deeply") from None
            if len(rendered.texts[-1]) > MAX_ROW_CHARACTERS:
                raise row_too_long(source, abs(number))
            for note in dict.fromkeys(reader.notes + rendered.notes):
                first_places.setdefault(note, row_place(source, number))
                note_counts[note] += 1
            cells = row if isinstance(row, dict) else {}
            columns |= dict.fromkeys(cells)
            summary.chat |= isinstance(example.prompt, list)
            # Only rewards read the cells, and only responses that were generated have a reward.
            texts = {
                "prompt": example.prompt,
                "given": example.given,
                "cells": cells if kind == "prompt" else {},
            }
            if file:
                texts["file"] = file
            if example.arguments:
                texts["arguments"] = example.arguments
            chunk.append(_Pending(file, number, rendered, json.dumps(texts, default=str)))
            characters += len(chunk[-1].stored) + len(rendered.texts[-1])
            if len(chunk) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                characters = 0
        if number is None:
            raise UserError(f"{source} has no rows")
    summary.columns = list(columns)
    summary.used_columns = [name for name in columns if column_key(name) in reader.used]
    for note, place in first_places.items():
        others = f" and {note_counts[note] - 1:,} more" if note_counts[note] > 1 else ""
        warn(f"{place}{others}: {note}")
    if chunk:
        yield chunk


def _length_problem(tokens: Tokens, limits: Limits) -> str | None:
    prompt = len(tokens.prompt)
    if prompt > limits.prompt_tokens and limits.prompt_tokens < limits.total_tokens:
        return f"the prompt has {prompt} tokens, over max_prompt_length={limits.prompt_tokens}"
    total = prompt + max(map(len, tokens.responses), default=0)
    if total > limits.total_tokens:
        return f"the row has {total} tokens, over context_length={limits.total_tokens}"
    return None


def _token_problem(tokens: Tokens, limits: Limits) -> str | None:
    if not tokens.prompt:
        return "the prompt has no tokens"
    if tokens.mask is not None and not any(tokens.mask):
        return "the row has no turn to train on; remove it"
    if max(map(max, (tokens.prompt, *tokens.responses))) >= limits.vocab:
        return f"the tokenizer gives an id outside the model's {limits.vocab} tokens"
    return None


def prepare(
    path: Any, split: str, settings: DataConfig, kind: str, tokenizer: Any, limits: Limits, target: Path
) -> Summary:
    """`path` is one source or a list of them."""
    first, *others = sources_of(path)
    summary = Summary(first, more_files=[SourceFile(source) for source in others])
    if others:
        summary.by_file = [FileTotals() for _ in summary.files]
    encoder = ExampleTokenizer(tokenizer, settings.train_on)
    with pa.ipc.new_file(target, SCHEMA) as writer:
        for chunk in _rendered_chunks(summary, split, settings, kind, encoder):
            kept = []
            for row, tokens in zip(chunk, encoder.encode([row.rendered for row in chunk])):
                problem = _length_problem(tokens, limits)
                if problem and settings.overlong == "drop":
                    summary.dropped += 1
                    continue
                if problem:
                    problem += "; raise the limit, or set data.overlong=drop"
                else:
                    problem = _token_problem(tokens, limits)
                if problem:
                    raise UserError(f"{row_place(summary.files[row.file].source, row.number)}: {problem}")
                summary.add(tokens, row.file)
                kept.append((tokens.prompt, tokens.responses, row.number, row.stored, tokens.mask))
            if kept:
                writer.write_batch(pa.record_batch(list(map(list, zip(*kept))), schema=SCHEMA))
    names = ", ".join([first, *others])
    if not summary.rows:
        raise UserError(f"{names} has no rows within the length limits; {summary.dropped} are longer")
    if summary.dropped:
        warn(f"{names}: dropped {summary.dropped} of {summary.rows + summary.dropped} rows as too long")
    return summary


def synthesize(rows: int, responses: int, lengths: Lengths, vocab: int, seed: int, target: Path) -> Summary:
    """Writes the rows of `data=synthetic`: random prompts and responses, whose lengths follow `lengths`."""
    summary = Summary("synthetic")
    random = np.random.default_rng(seed)
    prompts = Distribution(lengths.mean_prompt, lengths.max_prompt)
    sizes = np.random.RandomState(seed)
    stored = json.dumps({"prompt": "", "given": "", "cells": {}})
    with pa.ipc.new_file(target, SCHEMA) as writer:
        for number in range(rows):
            prompt = random.integers(vocab, size=prompts.draw(sizes, 1)).tolist()
            full = random.integers(vocab, size=(responses, lengths.max_response)).tolist()
            given = [ids[:length] for ids, length in zip(full, lengths.responses.draw(sizes, responses))]
            summary.add(Tokens(prompt, given))
            writer.write_batch(
                pa.record_batch([[prompt], [given], [number + 1], [stored], [None]], schema=SCHEMA)
            )
    return summary
