"""Words for the time that is left, in the log and in `status`."""

import math


def describe_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 90 else f"{math.ceil(seconds)} s"
