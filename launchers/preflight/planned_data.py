"""Measures `data.path` for `real-hpc plan`, which stores no rows and fetches no weights."""

import math
import tempfile
from pathlib import Path

from real_hpc.config import Config
from real_hpc.data.prepare import Limits, Summary, prepare
from real_hpc.data.tokenizing import byte_tokenizer, load_tokenizer
from real_hpc.errors import UserError, warn
from real_hpc.graph import DataflowGraph
from real_hpc.launchers.preflight.fetch import tokenizer_folder

BYTES_PER_TOKEN = 4
"""Typical of English text. It stands in for a tokenizer that cannot be fetched."""


def measure_data(config: Config, graph: DataflowGraph) -> Summary:
    model = config.actor if "actor" in graph.models or not config.reward.path else config.reward
    tokenizer, scale = byte_tokenizer(), 1
    if model.path:
        try:
            tokenizer = load_tokenizer(tokenizer_folder(model.path))
        except UserError:
            scale = BYTES_PER_TOKEN
            warn(
                f"the tokenizer of {model.path} is not available, so {scale} bytes of data count as one token"
            )
    if config.data.chat_template:
        tokenizer.chat_template = Path(config.data.chat_template).read_text(encoding="utf-8-sig")
    prompt_limit, context = config.max_prompt_length or config.context_length, config.context_length
    # A rough count must not refuse a row. Its lengths are cut to the limits instead.
    limits = (
        Limits(prompt_limit, context, len(tokenizer)) if scale == 1 else Limits(2**31, 2**31, len(tokenizer))
    )
    with tempfile.TemporaryDirectory() as scratch:
        source, split = str(config.data.path), config.data.split
        summary = prepare(
            source, split, config.data, graph.row_kind, tokenizer, limits, Path(scratch, "rows")
        )
    summary.max_prompt = min(math.ceil(summary.max_prompt / scale), prompt_limit)
    summary.max_response = min(math.ceil(summary.max_response / scale), context - 1)
    summary.prompt_tokens = min(math.ceil(summary.prompt_tokens / scale), summary.rows * summary.max_prompt)
    summary.response_tokens = min(summary.response_tokens / scale, summary.rows * summary.max_response)
    return summary
