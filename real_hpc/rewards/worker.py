"""A process that scores groups of responses. Each request and each reply is one JSON line.

Reward functions run on its main thread, so they can use `signal.alarm`.
"""

import json
import os
import sys

from real_hpc.errors import UserError
from real_hpc.processes import die_with_parent
from real_hpc.rewards.signatures import load_function, score_group
from real_hpc.user_code import describe_exception


def main() -> None:
    die_with_parent()
    # What the user's code prints or reads must not mix with the requests and replies.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        functions = [load_function(reference) for reference in sys.argv[1:]]
    except UserError as error:
        print(json.dumps({"error": str(error)}), file=replies, flush=True)
        return
    print("{}", file=replies, flush=True)
    for line in requests:
        index, group = json.loads(line)
        reply: dict[str, object]
        try:
            reply = {"scores": score_group(functions[index], group)}
        except UserError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": f"it raised {describe_exception(error)}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
