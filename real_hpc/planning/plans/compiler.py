"""Compiles a plan to steps: their order, their time, and what each keeps in memory.

This is the only description of a plan's work. The master sends these steps, the simulator plays them,
and the search compiles these same functions with Numba. So they use tables and allocate nothing.
A new kind of step is added here and in `runtime/worker.py`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.planning.plans.residency import (
    borrows_weights,
    engine_bytes,
    host_copy_bytes,
    is_loaded_earlier,
    needs_reallocation,
    offloaded_bytes,
    offloads,
    releases_early,
    shares_weights,
)
from real_hpc.planning.plans.tables import Table, layout_of, new_table
from real_hpc.planning.plans.transfers import Links, data_seconds, reallocation_seconds
from real_hpc.planning.plans.workload import Workload

NO_CALL = -1


class Kind(IntEnum):
    """Timelines store these names in lower case."""

    CALL = 0
    DATA = 1
    """Sends a call's outputs to the ranks of a call that reads them."""
    REALLOCATE = 2
    """Copies a model's weights, or only its adapters, from its home to another layout."""
    RELEASE = 3
    """Frees the copy that a reallocation made."""
    LOAD = 4
    ONLOAD = 5
    OFFLOAD = 6
    SAVE = 7
    TAKE = 8
    """Gives a call's outputs from what the rollout queue holds, without running its model."""
    START_ENGINE = 9
    """Starts vLLM, and puts it to sleep."""
    UPDATE_ENGINE = 10
    """Wakes vLLM, and sends it the weights on the call's layout."""
    SLEEP_ENGINE = 11


class Part(IntEnum):
    """Where a step belongs in an iteration with a rollout queue. The master repeats sampling and scoring."""

    TRAINING = 0
    OPENING = 1
    SAMPLING = 2
    SCORING = 3
    CLOSING = 4


class StepRow:
    kind: int
    call: int
    """The call that the step runs or serves. For a step on a model's home copy, it is the home call."""
    source: int
    """The call whose ranks send something. If nothing is sent, this equals `call`."""
    part: int
    offset: int
    """How many iterations later the step's results are trained on."""
    seconds: float
    kept_bytes: float
    """The lasting change in device memory on each of the call's ranks."""
    temporary_bytes: float
    """Device memory that each of the step's ranks needs only during the step."""
    host_bytes: float
    """The lasting change in host memory for each of the call's ranks."""
    start: float
    """When the step starts. The simulator fills this in."""


class Schedule(NamedTuple):
    """The compiler's input and output. To compile another plan, overwrite `calls` and set `length` to 0."""

    calls: Table
    input_bytes: np.ndarray
    """[call, producer]: the size of the producer's outputs that the call reads."""
    links: Links
    sampler: int
    scorer: int
    """The sampler and the scorer are the calls that run ahead for the rollout queue. Each may be NO_CALL."""
    staleness: int
    queue_bytes: float
    time_left_at_endings: np.ndarray
    order: np.ndarray
    """Scratch space in which `_add_levels` sorts the calls."""
    steps: Table
    length: np.ndarray
    """How many steps are filled in. It is an array of one element, so that compiled code can change it."""


def new_schedule(workload: Workload, calls: Table, links: Links) -> Schedule:
    names = workload.graph.order
    input_bytes = np.zeros((len(names), len(names)))
    for call, name in enumerate(names):
        for producer, keys in workload.graph.parents[name].items():
            input_bytes[call, names.index(producer)] = len(keys) * workload.key_bytes(producer)
        for producer in workload.graph.route_sources[name]:
            input_bytes[call, names.index(producer)] += workload.route_bytes(producer)
    # Compiled code checks no bounds, so the table has ample room.
    steps = new_table(StepRow, len(names) * (len(names) + 4 * len(Kind)))
    queued = [names.index(name) for name in workload.queued_calls]
    return Schedule(
        calls,
        input_bytes,
        links,
        sampler=queued[0] if queued else NO_CALL,
        scorer=queued[1] if len(queued) > 1 else NO_CALL,
        staleness=workload.rollout.staleness if workload.rollout else 0,
        queue_bytes=float(workload.queue_bytes),
        time_left_at_endings=workload.time_left_at_endings,
        order=np.zeros(len(names), int),
        steps=steps,
        length=np.zeros(1, int),
    )


def add_loading(schedule: Schedule) -> None:
    """Append the steps of a job's start. What they leave on the devices stays there between iterations."""
    calls = schedule.calls
    for call, row in enumerate(calls):
        # vLLM starts fully awake, so it goes first, while the devices are empty.
        if row.included and row.uses_vllm and not is_loaded_earlier(calls, call, in_vllm=True):
            asleep, active = engine_bytes(calls, call)
            awake = row.engine_weight_bytes + active
            _add(schedule, Kind.START_ENGINE, call, call, 0.0, asleep, awake, row.engine_host_bytes)
    for call, row in enumerate(calls):
        at_home = call == row.home
        own_copy = row.keeps_copies and layout_of(row) != layout_of(calls[row.home])
        if row.included and (at_home or (own_copy and not is_loaded_earlier(calls, call, in_vllm=False))):
            is_offloaded = at_home and offloads(calls, call)
            host_bytes = host_copy_bytes(row) if is_offloaded else 0.0
            _add(schedule, Kind.LOAD, call, call, kept=row.weight_bytes + row.state_bytes, host=host_bytes)
            if is_offloaded:
                _add_offload(schedule, call)


def add_iteration(schedule: Schedule) -> None:
    """Append one iteration's steps.

    With a rollout queue, the sampler always gets the newest weights first. If it samples for a later
    iteration on ranks of its own, it comes last in the order, so that no training step waits for it.
    """
    if schedule.sampler == NO_CALL:
        _add_levels(schedule)
        return
    sampler = schedule.sampler
    first = schedule.length[0]
    if needs_reallocation(schedule.calls, sampler):
        _add_reallocation(schedule, sampler)
    _add_engine_update(schedule, sampler)
    _assign_part(schedule, first, Part.OPENING)
    if not _samples_beside_training(schedule):
        _add_rollout(schedule)
    # The queued results go out at once, which frees their ranks for the next round.
    for call in (sampler, schedule.scorer):
        if call != NO_CALL:
            _add(schedule, Kind.TAKE, call, call)
            for reader in range(call + 1, len(schedule.calls)):
                _add_data(schedule, reader, call)
    _add_levels(schedule)
    if _samples_beside_training(schedule):
        _add_rollout(schedule)


def _samples_beside_training(schedule: Schedule) -> bool:
    if not schedule.staleness:
        return False
    row = schedule.calls[schedule.sampler]
    own = layout_of(row)
    home = layout_of(schedule.calls[row.home])
    return own.stop_rank <= home.first_rank or home.stop_rank <= own.first_rank


def _add_rollout(schedule: Schedule) -> None:
    """Append the steps that run ahead. Their seconds cover all of an iteration's expected rounds."""
    sampler = schedule.sampler
    scorer = schedule.scorer
    no_calls = schedule.order[:0]
    row = schedule.calls[sampler]
    first = schedule.length[0]
    _add_own_work(schedule, sampler, schedule.queue_bytes / layout_of(row).dp)
    first = _assign_part(schedule, first, Part.SAMPLING)
    if scorer != NO_CALL:
        _add(schedule, Kind.TAKE, sampler, sampler)
        _add_data(schedule, scorer, sampler)
        _add_inputs(schedule, scorer, no_calls)
        _add_call(schedule, scorer, no_calls)
    first = _assign_part(schedule, first, Part.SCORING)
    _add_engine_sleep(schedule, sampler)
    if borrows_weights(schedule.calls, sampler) and not releases_early(schedule.calls, sampler):
        _add(schedule, Kind.RELEASE, sampler, sampler, kept=-row.weight_bytes)
    _assign_part(schedule, first, Part.CLOSING)


def _assign_part(schedule: Schedule, first: int, part: Part) -> int:
    """Assign all steps since `first` to a part that runs ahead. Returns where the next part starts."""
    for step in schedule.steps[first : schedule.length[0]]:
        step.part = part
        step.offset = schedule.staleness
    return schedule.length[0]


def _add_levels(schedule: Schedule) -> None:
    """Append the calls that do not run ahead, level by level of the graph.

    A level's transfers come before its calls, because a transfer needs both meshes and would otherwise
    make one call wait for another. Larger meshes go first, so that smaller ones then run side by side.
    """
    calls = schedule.calls
    order = schedule.order
    for call, row in enumerate(calls):
        # A call's position is the number of calls that sort before it.
        position = 0
        key = (row.level, -layout_of(row).size, call)
        for other, other_row in enumerate(calls):
            position += (other_row.level, -layout_of(other_row).size, other) < key
        order[position] = call
    start = 0
    for stop in range(1, len(order) + 1):
        if stop == len(order) or calls[order[stop]].level != calls[order[start]].level:
            for position in range(start, stop):
                if _runs_in_level(schedule, order[position]):
                    _add_inputs(schedule, order[position], order[start:position])
            for position in range(start, stop):
                if _runs_in_level(schedule, order[position]):
                    _add_call(schedule, order[position], order[position + 1 : stop])
            start = stop


def add_saving(schedule: Schedule) -> None:
    """Append the steps that write a checkpoint. Offloaded state is saved from its copy on the host."""
    for call, row in enumerate(schedule.calls):
        if row.trained and call == row.home:
            _add(schedule, Kind.SAVE, call, call)
    if schedule.sampler != NO_CALL:
        _add(schedule, Kind.SAVE, schedule.sampler, schedule.sampler)


def _runs_in_level(schedule: Schedule, call: int) -> bool:
    return schedule.calls[call].included and call != schedule.sampler and call != schedule.scorer


def _add_inputs(schedule: Schedule, call: int, earlier_in_level: np.ndarray) -> None:
    if needs_reallocation(schedule.calls, call) and not _has_copy_through(schedule, call, earlier_in_level):
        _add_reallocation(schedule, call)
    for producer in range(call):
        if _runs_in_level(schedule, producer):
            _add_data(schedule, call, producer)


def _add_reallocation(schedule: Schedule, call: int) -> None:
    calls = schedule.calls
    row = schedule.calls[call]
    weights_on_host = not row.trained and offloads(calls, row.home)
    if weights_on_host:
        _add_onload(schedule, row.home)
    size = row.moved_bytes
    kept = 0.0 if row.keeps_copies else row.weight_bytes
    source = layout_of(calls[row.home])
    seconds = reallocation_seconds(schedule.links, source, layout_of(row), size, row.moved_expert_share)
    staged = 2 * min(BUCKET_BYTES, size)  # one bucket going out, and one coming in
    _add(schedule, Kind.REALLOCATE, call, row.home, seconds, kept=kept, temporary=staged)
    if weights_on_host:
        _add_offload(schedule, row.home)


def _add_data(schedule: Schedule, call: int, producer: int) -> None:
    source = layout_of(schedule.calls[producer])
    target = layout_of(schedule.calls[call])
    size = schedule.input_bytes[call, producer]
    if size and source != target:
        _add(schedule, Kind.DATA, call, producer, data_seconds(schedule.links, source, target, size))


def _add_call(schedule: Schedule, call: int, later_in_level: np.ndarray) -> None:
    calls = schedule.calls
    row = schedule.calls[call]
    # A trained model offloads only its optimizer state, which only its train call needs.
    uses_offloaded = call == row.home if row.trained else layout_of(row) == layout_of(calls[row.home])
    onloads = uses_offloaded and offloads(calls, row.home)
    if onloads:
        _add_onload(schedule, row.home)
    _add_engine_update(schedule, call)
    _add_own_work(schedule, call, 0.0)
    _add_engine_sleep(schedule, call)
    if onloads:
        _add_offload(schedule, row.home)
    holds_copy = borrows_weights(calls, call) and not releases_early(calls, call)
    if holds_copy and not _has_copy_through(schedule, call, later_in_level):
        _add(schedule, Kind.RELEASE, call, call, kept=-row.weight_bytes)


def _add_own_work(schedule: Schedule, call: int, host_bytes: float) -> None:
    """Append the step in which the call itself runs."""
    calls = schedule.calls
    row = calls[call]
    seconds = max(row.seconds, _scoring_left(schedule, call)) if row.background_seconds else row.seconds
    kept = engine_bytes(calls, call)[1]
    _add(schedule, Kind.CALL, call, call, seconds, kept, row.active_bytes, host_bytes)


def _scoring_left(schedule: Schedule, call: int) -> float:
    """The seconds that reward functions still need when their call begins, if they score early."""
    calls = schedule.calls
    work = calls[call].background_seconds
    producer = 0
    for earlier in range(call):
        if schedule.input_bytes[call, earlier]:
            producer = earlier
    if schedule.staleness and producer == schedule.sampler and call != schedule.scorer:
        # The groups ended an iteration ago, so the functions have worked beside all other calls since.
        for other, row in enumerate(calls):
            if other != call and not (other == producer and _samples_beside_training(schedule)):
                work -= row.seconds
        return work
    # Once some part of the groups has ended, the functions have no more pauses.
    left = 0.0
    parts = len(schedule.time_left_at_endings)
    for ended, time_left in enumerate(schedule.time_left_at_endings):
        left = max(left, work * (1 - ended / parts) - calls[producer].seconds * time_left)
    return left


def _add_engine_update(schedule: Schedule, call: int) -> None:
    """vLLM wakes its cache only in the call, so the cache can take the place of our copy of the weights."""
    row = schedule.calls[call]
    if row.uses_vllm:
        seconds = row.sleep_seconds + row.update_seconds
        _add(schedule, Kind.UPDATE_ENGINE, call, call, seconds, row.engine_weight_bytes, row.update_bytes)
        if releases_early(schedule.calls, call):
            _add(schedule, Kind.RELEASE, call, call, kept=-row.weight_bytes)


def _add_engine_sleep(schedule: Schedule, call: int) -> None:
    row = schedule.calls[call]
    if row.uses_vllm:
        freed = row.engine_weight_bytes + engine_bytes(schedule.calls, call)[1]
        _add(schedule, Kind.SLEEP_ENGINE, call, call, row.sleep_seconds, -freed)


def _add_onload(schedule: Schedule, home: int) -> None:
    row = schedule.calls[home]
    seconds = host_copy_bytes(row) * schedule.links.host_copy
    _add(schedule, Kind.ONLOAD, home, home, seconds, kept=offloaded_bytes(row))


def _add_offload(schedule: Schedule, home: int) -> None:
    """Frozen weights keep their copy on the host, so only optimizer state takes time."""
    row = schedule.calls[home]
    seconds = row.optimizer_bytes * schedule.links.host_copy
    _add(schedule, Kind.OFFLOAD, home, home, seconds, kept=-offloaded_bytes(row))


def _add(
    schedule: Schedule,
    kind: Kind,
    call: int,
    source: int,
    seconds: float = 0.0,
    kept: float = 0.0,
    temporary: float = 0.0,
    host: float = 0.0,
) -> None:
    step = schedule.steps[schedule.length[0]]
    step.kind = kind
    step.call = call
    step.source = source
    step.seconds = seconds
    step.kept_bytes = kept
    step.temporary_bytes = temporary
    step.host_bytes = host
    step.part = Part.TRAINING
    step.offset = 0
    schedule.length[0] += 1


def _has_copy_through(schedule: Schedule, call: int, in_level: np.ndarray) -> bool:
    """Whether another call's copy of the weights serves this call too."""
    for other in in_level:
        if _runs_in_level(schedule, other) and shares_weights(schedule.calls, call, other):
            return True
    return _samples_beside_training(schedule) and shares_weights(schedule.calls, call, schedule.sampler)
