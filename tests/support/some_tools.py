"""Tools, an environment and a reward for the tests. The tools end in a new order in every run."""

import asyncio
import random
import time


def _pause():
    return random.SystemRandom().random() / 50


def twice(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    time.sleep(_pause())
    return 2 * x


async def invert(x: int) -> float:
    """Divides 1 by it.

    Args:
        x: A number.
    """
    await asyncio.sleep(_pause())
    return 1 / x


FUNCTIONS = [twice, invert]


class Tally:
    def reset(self, number, **row):
        self.total = number
        return "+" * (number % 3) or None

    def add(self, x: int) -> int:
        """Adds to the total.

        Args:
            x: A number.
        """
        time.sleep(_pause())
        self.total += x
        return self.total

    def get_reward(self):
        return self.total % 3


def judge(completions, environments):
    outputs = [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions]
    return [len("".join(own)) / 50 + each.total / 10 for own, each in zip(outputs, environments)]
