"""The messages between a rank and its vLLM child. Both import them, perhaps under different Pythons."""

from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec

from real_hpc.backend.signed_store import StoreAddress


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Drafts(msgspec.Struct, array_like=True):
    method: str
    tokens: int
    config: dict[str, Any]
    """The contents of the drafter's config.json, if it is a model."""
    files: list[str]
    """The files that hold its weights."""


class Start(Message):
    model_config: dict[str, Any]
    """The contents of a config.json."""
    device: str
    dtype: str
    tp: int
    store: StoreAddress | None
    """Where the children of a replica meet, if it has several."""
    cache_bytes: int
    kept_tokens: int
    """The room in host memory for kept caches."""
    page_tokens: int
    prefill_tokens: int
    burst_steps: int
    """The most steps that one order takes."""
    rows: int
    sequence_tokens: int
    lora_rank: int | None
    lora_config: dict[str, Any] | None
    """The adapter's settings, as in PEFT's adapter_config.json."""
    drafts: Drafts | None
    quantization: str | None
    cache_dtype: str | None
    has_experts: bool
    is_recurrent: bool
    reports_routes: bool


class Update(Message):
    """Announces new weights. `Bucket` messages follow, and an empty bucket ends them."""

    is_adapter: bool


class Piece(msgspec.Struct, array_like=True):
    """Consecutive rows or columns of a tensor. `name` is the tensor's Hugging Face name."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """The whole tensor's shape, before it is transposed."""
    transposed: bool
    corner: tuple[int, ...]
    size: tuple[int, ...]


class Bucket(Message):
    """The shared memory holds these pieces' values."""

    pieces: list[Piece]
    starts: list[int]
    """The first byte of each piece."""


class Submission(msgspec.Struct, array_like=True):
    number: int
    tokens: list[int]
    seed: int
    cache_name: int
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop_tokens: tuple[int, ...]
    with_adapters: bool
    keeps_at_limit: bool
    """Whether the host keeps the cache under its name if the request reaches `max_tokens`."""
    keeps_at_stop: bool
    """Whether it does so however the request ends, even by an abort."""
    routes_from: int | None


class Step(Message):
    aborted: list[int]
    submitted: list[Submission]
    most_steps: int
    """With 0, the child may be asleep."""
    trimmed: list[tuple[int, int]] = []
    """Caches' names, and the most tokens that each keeps. This comes after aborts, before submissions."""


class Sleep(Message):
    pass


class Routes(msgspec.Struct, array_like=True):
    first_position: int
    experts: bytearray
    """[positions, layers with experts, experts per token], in one byte each, or two past 256 experts."""


class Progress(msgspec.Struct, array_like=True):
    number: int
    tokens: list[int]
    logprobs: list[float]
    step_starts: list[int]
    """Where in `tokens` each decode step's tokens begin."""


class Done(Message):
    progress: list[Progress] = []
    routes: dict[int, Routes] = {}
    """The new routes by response. A response that is still being prefilled has them without progress."""


class Failed(Message):
    error: str
    is_out_of_memory: bool


Order = Start | Update | Bucket | Step | Sleep
Answer = Done | Failed
Incoming = TypeVar("Incoming")


class Link(Generic[Incoming]):
    """One end of a child's socket. It raises EOFError or ConnectionError once the other process has ended."""

    def __init__(self, descriptor: int, incoming: Any) -> None:
        self._connection = Connection(descriptor)
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: Message) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Incoming:
        return self._decoder.decode(self._connection.recv_bytes())

    def close(self) -> None:
        self._connection.close()
