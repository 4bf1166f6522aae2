"""What is known about a stored data set without reading it, and how a launch describes it to the user."""

import functools
import itertools
import os
import re
import statistics
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from real_hpc.core.stored import Omissible
from real_hpc.data.columns import column_key
from real_hpc.data.readers.sources import is_file_name, row_place
from real_hpc.data.store import Row
from real_hpc.data.tokenizing import Tokens

PART_CHARACTERS = 240
MOST_PARTS = 6
MOST_NAMES = 12


class SourceFile(Struct):
    source: str
    sha256: str | None = None


class FileTotals(Struct):
    """One file's part of a `Summary`'s totals."""

    rows: int = 0
    prompt_tokens: int = 0
    response_tokens: float = 0.0


class Summary(Struct):
    """A data set's counts and lengths, which the planner reads."""

    source: str
    """The first file."""
    rows: int = 0
    dropped: int = 0
    prompt_tokens: int = 0
    response_tokens: float = 0.0
    """The sum over all rows. A pair counts as the mean of its two lengths."""
    max_prompt: int = 0
    max_response: int = 0
    columns: list[str] = []
    chat: bool = False
    sha256: str | None = None
    more_files: list[SourceFile] = []
    used_columns: list[str] = []
    all_response_tokens: int = 0
    """The sum over all rows. A pair counts with both its responses."""
    masked_tokens: int = 0
    """The number of response tokens that are not trained."""
    version: Omissible[int] = None
    """How often `resume` has read these rows anew. Each version has its own file."""
    by_file: Omissible[list[FileTotals]] = None
    """Only a data set of several files has these."""

    @property
    def files(self) -> list[SourceFile]:
        return [SourceFile(self.source, self.sha256), *self.more_files]

    def place(self, row: Row) -> str:
        return row_place(self.files[row.file].source, row.number)

    def all_cells(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A row's cells, with None in each column that only other rows have."""
        return dict.fromkeys(self.columns) | cells

    def columns_of(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """Each column's values in some rows. A column is also there in lower case, with underscores."""
        columns = {name: [row.cells.get(name) for row in rows] for name in self.columns}
        return {column_key(name): values for name, values in columns.items()} | columns

    @property
    def has_sources(self) -> bool:
        return bool(self.more_files) or "data_source" in map(column_key, self.columns)

    def data_source(self, row: Row) -> str | None:
        """The row's `data_source` column, or else the name of its file if there are several."""
        for name, value in row.cells.items():
            if column_key(name) == "data_source" and value is not None:
                return str(value)
        return _short_names(*(file.source for file in self.files))[row.file] if self.more_files else None

    def mean_lengths(self, weights: list[float] | None) -> tuple[float, float]:
        """The mean tokens of a prompt and of a given response, in batches that these weights mix."""
        parts = [(part, weight) for part, weight in zip(self.by_file or [], weights or []) if part.rows]
        if not any(weight for _, weight in parts):
            return self.prompt_tokens / self.rows, self.response_tokens / self.rows
        shares = [weight for _, weight in parts]
        prompt = statistics.fmean([part.prompt_tokens / part.rows for part, _ in parts], shares)
        response = statistics.fmean([part.response_tokens / part.rows for part, _ in parts], shares)
        return prompt, response

    def add(self, tokens: Tokens, file: int = 0) -> None:
        responses = tokens.responses
        all_totals: list[Summary | FileTotals] = [self, self.by_file[file]] if self.by_file else [self]
        for totals in all_totals:
            totals.rows += 1
            totals.prompt_tokens += len(tokens.prompt)
            if responses:
                totals.response_tokens += sum(map(len, responses)) / len(responses)
        self.max_prompt = max(self.max_prompt, len(tokens.prompt))
        if responses:
            self.max_response = max(self.max_response, *map(len, responses))
            self.all_response_tokens += sum(map(len, responses))
            self.masked_tokens += (tokens.mask or []).count(False)


@functools.cache
def _short_names(*sources: str) -> list[str]:
    """Each file's name without its suffix. If names repeat, they keep the folders in which they differ."""
    paths = [
        os.path.splitext(each.removesuffix(".gz"))[0] if is_file_name(each) else each for each in sources
    ]
    for depth in range(1, max(path.count("/") for path in paths) + 2):
        names = ["/".join(path.split("/")[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [os.path.basename(source) for source in sources]


def describe_data(
    split: str, summary: Summary, tokenizer: Any, example: Row | None, *, has_functions: bool
) -> str:
    lines = [f"{split} data: {_listed([each.source for each in summary.files])}", f"  {_counts(summary)}"]
    if summary.used_columns:
        lines.append(f"  columns used: {_listed(summary.used_columns)}")
    if others := [name for name in summary.columns if name not in summary.used_columns]:
        lines.append(f"  columns {'left for the reward' if has_functions else 'not used'}: {_listed(others)}")
    if example:
        marks = "with its trained tokens in ⟦ ⟧" if example.response_ids else "as the model gets it"
        lines.append(f"  {summary.place(example).rpartition('/')[2]}, {marks}:")
        lines += [f"    {line}" for line in _example_lines(example, tokenizer)]
    return "".join(f"{line}\n" for line in lines)


def _listed(names: list[str]) -> str:
    listed = _printable(", ".join(names[:MOST_NAMES]))
    rest = len(names) - MOST_NAMES
    return f"{listed} and {rest} more" if rest > 0 else listed


def _counts(summary: Summary) -> str:
    counts = f"{summary.rows:,} rows"
    if summary.dropped:
        counts += f" ({summary.dropped:,} more dropped)"
    if not summary.response_tokens:
        return f"{counts}, {summary.prompt_tokens:,} prompt tokens, at most {summary.max_prompt:,} per row"
    trained = summary.all_response_tokens - summary.masked_tokens
    tokens = summary.prompt_tokens + summary.all_response_tokens
    return f"{counts}, {tokens:,} tokens, {trained:,} of them trained"


def _example_lines(row: Row, tokenizer: Any) -> list[str]:
    def shown(ids: list[int], mask: list[bool]) -> str:
        parts = []
        for trained, pairs in itertools.groupby(zip(ids, mask), key=lambda pair: pair[1]):
            text = _printable(_shortened(tokenizer.decode([token for token, _ in pairs])))
            parts.append(f"⟦{text}⟧" if trained else text)
        return "".join(parts if len(parts) <= MOST_PARTS else [*parts[: MOST_PARTS - 2], " … ", *parts[-2:]])

    prompt = shown(row.prompt_ids, [False] * len(row.prompt_ids))
    responses = [shown(ids, row.mask or [True] * len(ids)) for ids in row.response_ids]
    if len(responses) < 2:
        return [prompt + "".join(responses)]
    return [prompt, f"chosen:   {responses[0]}", f"rejected: {responses[1]}"]


def _shortened(text: str) -> str:
    half = PART_CHARACTERS // 2
    return text if len(text) <= PART_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _printable(text: str) -> str:
    """Line ends show as escapes, and no control character reaches the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
