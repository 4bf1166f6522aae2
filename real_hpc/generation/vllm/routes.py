"""Collects the experts that each position chose, as soon as vLLM has computed it. It runs in the child.

vLLM captures the routes, and keeps those of its prefix cache. But it gives them out only when a request ends
by itself, so a turn that a stop string ends would get none. Like `internals.py`, this uses private parts.
"""

from typing import Any

import numpy as np

from real_hpc.generation.vllm.messages import Routes, Submission

_NUMBER = "routes_for"


def route_settings(submission: Submission) -> dict[str, Any]:
    """The sampling settings that ask for a submission's routes."""
    if submission.routes_from is None:
        return {"routed_experts_prompt_start": len(submission.tokens)}
    return {"routed_experts_prompt_start": submission.routes_from, "extra_args": {_NUMBER: submission.number}}


class RouteCollector:
    def __init__(self, core: Any, runner: Any) -> None:
        self._core = core
        self._found: dict[int, Routes] = {}
        self._read_step = runner.aux_output_connector.process_output
        self._take_accepted = core.scheduler.aux_output_connector.take_output
        runner.aux_output_connector.process_output = self._read_step_with_chunks
        core.scheduler.aux_output_connector.take_output = self._collect_accepted

    def take(self) -> dict[int, Routes]:
        """The routes that each response has gained since the last call."""
        found = self._found
        self._found = {}
        return found

    def forget(self, number: int) -> None:
        self._found.pop(number, None)

    def await_running_steps(self) -> None:
        """vLLM fails if its prefix cache is reset while a step's routes are unread."""
        for future, *_ in reversed(self._core.batch_queue or ()):
            future.result()

    def _read_step_with_chunks(self, step: Any) -> dict[str, Any]:
        """Takes the routes of a prefill's earlier chunks too.

        vLLM would look them up in whole pages after the last chunk, and a kept cache ends within a page.
        """
        unfinished = np.flatnonzero(step.num_sampled == 0)
        step.num_sampled = np.ones_like(step.num_sampled)
        outputs = self._read_step(step)
        for request_id in (step.request_ids[row] for row in unfinished):
            request = self._core.scheduler.requests.get(request_id)
            if request is not None and (chunk := outputs.get(request_id)):
                self._collect(request, chunk.token_start, chunk.rows)
                # A preempted request starts again, and must not ask for these positions a second time.
                request.sampling_params.routed_experts_prompt_start = chunk.token_start + len(chunk.rows)
        return outputs

    def _collect_accepted(self, request: Any, outputs: dict[str, Any]) -> None:
        """This gives vLLM nothing, or it would hold each step's pinned memory until the request ends."""
        if (rows := self._take_accepted(request, outputs)) is not None:
            self._collect(request, outputs[request.request_id].token_start, rows)

    def _collect(self, request: Any, first_position: int, rows: np.ndarray) -> None:
        if asked := request.sampling_params.extra_args:
            routes = self._found.setdefault(asked[_NUMBER], Routes(first_position, bytearray()))
            routes.experts += rows.tobytes()
