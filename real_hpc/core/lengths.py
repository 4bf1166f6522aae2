"""How long prompts and responses are. The planner prices these lengths, and synthetic data draws them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from real_hpc.core.limits import KEPT_CHUNK_TOKENS

SCORES = np.linspace(-4, 4, 65)
"""A distribution is stored as its values at these standard normal scores."""
_WEIGHTS = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()
LOG_NORMAL = tuple(np.exp(0.9 * SCORES).tolist())
"""The default shape: a log-normal distribution with a sigma of 0.9."""
GROUP_SHARE = 2 / 3
"""The share of the variance that a prompt's responses have in common."""
MOMENTS = (np.arange(32) + 0.5) / 32
"""Evenly spaced shares, at which we look at a round or at a batch's groups."""

_normal_score = np.vectorize(NormalDist().inv_cdf, otypes=[float])


def expected_top_score(count: Any) -> Any:
    """The expected largest of `count` standard normal values, by Blom's formula."""
    return _normal_score((count - 0.375) / (count + 0.25))


def _top_variance(count: Any) -> Any:
    """The variance of the largest of `count` standard normal values, roughly."""
    return 1 / (1 + 0.8 * np.log(count))


def _group_top_score(responses: Any, group_score: Any) -> Any:
    """The score of a group's longest response. It is roughly normal, and `group_score` places it."""
    own = 1 - GROUP_SHARE
    deviation = (GROUP_SHARE + own * _top_variance(responses)) ** 0.5
    return own**0.5 * expected_top_score(responses) + deviation * group_score


def shape_of_sample(lengths: Sequence[int]) -> list[float]:
    return np.quantile(np.maximum(lengths, 1), [NormalDist().cdf(score) for score in SCORES]).tolist()


@dataclass(frozen=True)
class Distribution:
    """Lengths of one shape, scaled so that they have this mean after they are cut at the limit."""

    mean: float
    limit: int
    shape: tuple[float, ...] = LOG_NORMAL

    @functools.cached_property
    def _values(self) -> np.ndarray:
        shape = np.array(self.shape)
        low = 1 / shape[-1]
        high = self.limit / shape[0]
        for _ in range(0 if self.mean >= self.limit else 50):
            middle = (low * high) ** 0.5
            if np.clip(middle * shape, 1, self.limit) @ _WEIGHTS < self.mean:
                low = middle
            else:
                high = middle
        return np.clip(high * shape, 1, self.limit)

    @property
    def variance(self) -> float:
        return 0.0 if self.mean >= self.limit else float((self._values - self.mean) ** 2 @ _WEIGHTS)

    def expected(self, function: Callable[[np.ndarray], np.ndarray]) -> float:
        """The mean of a function of the length."""
        return float(function(self._values) @ _WEIGHTS)

    def longest(self, prompts: Any, responses: Any) -> Any:
        """The expected longest response of some groups."""
        score = _group_top_score(responses, expected_top_score(prompts))
        return np.maximum(self.mean, np.interp(score, SCORES, self._values))

    def time_left_at_endings(self, responses: int) -> np.ndarray:
        """The share of generation's time that is left when each of `MOMENTS` of the groups has ended."""
        ends = np.interp(_group_top_score(responses, _normal_score(MOMENTS)), SCORES, self._values)
        # Time is taken to pass as the cache is read, and a response reads the square of its length.
        read = np.minimum(self._values, ends[:, None]) ** 2 @ _WEIGHTS
        return 1 - read / (self._values**2 @ _WEIGHTS)

    def in_flight(self, round_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """The unfinished responses and their tokens at a round's `MOMENTS`, per response that it starts."""
        steps = MOMENTS * min(round_tokens, self._values[-1])
        lengths = np.arange(0, self.limit, round_tokens)[:, None] + steps
        longer = np.append(np.cumsum(_WEIGHTS[::-1])[::-1], 0)
        unfinished = longer[np.searchsorted(self._values, lengths)]
        return unfinished.sum(0), (unfinished * lengths).sum(0)

    def shape_reaching(self, longest: float, prompts: int, responses: int) -> list[float]:
        """A shape that gives some groups this longest response: the present shape, or else a log-normal."""

        def with_sigma(sigma: float) -> "Distribution":
            return Distribution(self.mean, self.limit, tuple(np.exp(sigma * SCORES).tolist()))

        if abs(self.longest(prompts, responses) / longest - 1) < 0.1:
            return list(self.shape)
        low = 0.0
        high = 2.0
        for _ in range(12):
            middle = (low + high) / 2
            if with_sigma(middle).longest(prompts, responses) < longest:
                low = middle
            else:
                high = middle
        return list(with_sigma(high).shape)

    def resumed_tokens(self, round_tokens: int) -> tuple[float, float]:
        """How often the mean response goes on in a later round, and the sum of its lengths at those times."""
        times = np.ceil(self._values / round_tokens) - 1
        return float(times @ _WEIGHTS), float(round_tokens * times * (times + 1) / 2 @ _WEIGHTS)

    def _variance_in_rounds(self, round_tokens: int) -> float:
        """A round samples a first part of some responses, and a second or later part of others."""
        starts = np.arange(0, self.limit, round_tokens)[:, None]
        parts = np.clip(self._values - starts, 0, round_tokens)
        return float(((parts - (parts @ _WEIGHTS)[:, None]) ** 2 @ _WEIGHTS).sum())

    def imbalance(
        self, prompts: Any, responses: Any, replicas: Any, round_tokens: int | None = None, sharers: Any = 1
    ) -> Any:
        """The busiest replica's tokens over the mean, if each has `responses` of each of `prompts` groups.

        A group is divided among `sharers` replicas. They differ only in what its responses do not share.
        """
        variance = self.variance
        if round_tokens and round_tokens < self.limit:
            variance = self._variance_in_rounds(round_tokens)
        common = variance * GROUP_SHARE / prompts
        own = variance * (1 - GROUP_SHARE) / responses / prompts
        excess = expected_top_score(sharers) * own**0.5
        excess += expected_top_score(replicas / sharers) * (common + own * _top_variance(sharers)) ** 0.5
        return np.minimum(1 + excess / self.mean, self.limit / self.mean)

    def draw(self, random: np.random.RandomState, responses: int) -> list[int]:
        """One group's lengths."""
        common = random.standard_normal()
        own = random.standard_normal(responses)
        scores = GROUP_SHARE**0.5 * common + (1 - GROUP_SHARE) ** 0.5 * own
        return np.interp(scores, SCORES, self._values).round().astype(int).tolist()


@dataclass(frozen=True)
class Lengths:
    """Lengths in tokens. Time is estimated from their distribution, and memory from the longest."""

    mean_prompt: float
    mean_response: float
    max_prompt: int
    max_response: int
    response_shape: tuple[float, ...] = LOG_NORMAL

    @functools.cached_property
    def responses(self) -> Distribution:
        return Distribution(self.mean_response, self.max_response, self.response_shape)

    def kept_tokens(self, round_tokens: int) -> float:
        """The host's room that interrupted responses fill after a round, per response that a round starts."""
        done = np.arange(round_tokens, self.max_response, round_tokens)[:, None]
        chunks = np.ceil((self.mean_prompt + done - 1) / KEPT_CHUNK_TOKENS)
        return KEPT_CHUNK_TOKENS * self.responses.expected(lambda length: (chunks * (length > done)).sum(0))

    @property
    def even(self) -> bool:
        return self.mean_prompt >= self.max_prompt and self.mean_response >= self.max_response
