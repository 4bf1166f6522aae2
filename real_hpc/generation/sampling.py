"""Samples tokens with the Gumbel-max trick, using hashed noise instead of a random number generator.

The noise depends on a sequence's key, the position and the vocabulary index, never on a rank or
a batch slot. Noise is drawn in two levels, a block of the vocabulary and then a token in the block,
so a token needs about a thousand random numbers and not one for each entry of the vocabulary.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.generation.stop_strings import StopStrings

BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    greedy: bool = False
    stop_tokens: tuple[int, ...] = ()
    stop_strings: StopStrings | None = None
    takes_replies: bool = False
    """Whether a response that stops waits for a reply, and may then go on."""
    with_adapters: bool = True

    def with_stop_strings(self, strings: tuple[str, ...]) -> "Sampling":
        """Adds to `stop_strings`, which may be empty but must be there to decode tokens."""
        if not strings:
            return self
        assert self.stop_strings is not None
        return replace(self, stop_strings=self.stop_strings.with_more(strings))

    def stops(self, tokens: Sequence[int], start: int = 0) -> bool:
        """Whether the last token ends the turn that began at `start`."""
        if tokens[-1] in self.stop_tokens:
            return True
        return bool(self.stop_strings and self.stop_strings.end(tokens, start))


def sequence_keys(purpose: str, rows: Sequence[int], responses: int) -> Tensor:
    """A 64-bit key [rows, responses] for each sequence. `purpose` holds seed, iteration and call."""
    digests = (
        hashlib.blake2b(f"{purpose}/{row}/{member}".encode(), digest_size=8).digest()
        for row in rows
        for member in range(responses)
    )
    keys = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(keys, dtype=torch.long).view(len(rows), responses)


def _split_mix(state: Tensor, counter: Tensor) -> Tensor:
    """Output number `counter` of SplitMix64 (Steele, Lea and Flood, 2014), in wrapping signed integers."""
    x = state + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))


def _gumbel(state: Tensor, index: Tensor) -> Tensor:
    uniform = ((_split_mix(state, index) & (2**52 - 1)).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    if not top_k and top_p >= 1:
        return probabilities
    vocab = probabilities.shape[1]
    best = probabilities.topk(min(top_k or vocab, vocab)).values
    floor = best[:, -1:]
    if top_p < 1:
        mass = best.cumsum(1)
        needed = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        floor = best.gather(1, needed.clamp(max=best.shape[1] - 1))
    return probabilities * (probabilities >= floor)


def sample(logits: Tensor, keys: Tensor, position: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Returns one token per row, and its log-probability after the temperature but before top-k and top-p."""
    probabilities = (logits if settings.temperature == 1 else logits / settings.temperature).softmax(1)
    if settings.greedy:
        tokens = logits.argmax(1, keepdim=True)
    else:
        kept = _truncate(probabilities, settings.top_k, settings.top_p)
        if spare := -kept.shape[1] % BLOCK:
            kept = F.pad(kept, (0, spare))
        state = _split_mix(keys, position)[:, None]
        mass = kept.unflatten(1, (-1, BLOCK)).sum(2)
        block_numbers = torch.arange(mass.shape[1], device=logits.device)
        block = (mass.log() + _gumbel(state, -2 - block_numbers)).argmax(1, keepdim=True)
        members = block * BLOCK + torch.arange(BLOCK, device=logits.device)
        choice = (kept.gather(1, members).log() + _gumbel(state, members)).argmax(1, keepdim=True)
        # Only non-finite logits can point past the vocabulary.
        tokens = members.gather(1, choice).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
