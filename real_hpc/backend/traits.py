"""What the rest of the program may know about a kind of device. This file needs no torch."""

from dataclasses import dataclass

from real_hpc.core.limits import Paging


@dataclass(frozen=True)
class DeviceTraits:
    own_memory: bool
    """Whether the device has its own memory. NCCL and the CUDA context then take some of it."""
    shares_cores: bool
    """Whether the ranks of a node compute on the node's cores, and so slow each other down."""
    usable_share: float
    """The default of `cluster.usable_memory`."""
    paging: Paging
    vllm_paging: Paging
    widened_elements: int
    """How many elements of a large matrix are converted to float32 at once."""
    logit_elements: int
    """The most logits that are held in memory at once."""
    has_flash: bool
    has_triton: bool

    # The rest describes the backend's kernels to the memory estimate.
    allocator_gaps: float = 1.0
    """The bytes that the allocator reserves per byte of short-lived tensors, because of fragmentation."""
    workspace_bytes: int = 0
    driver_bytes: int = 0
    """The host memory that the driver takes per rank."""
    mask_copies: int = 1
    """How many mask-sized tensors stay reserved after an attention mask is built."""
    repeats_keys: bool = False
    """Whether attention without flash copies a key for every query head."""
    gathers_pages: bool = False
    """Whether decoding without paged flash copies pages and needs a mask."""
    replays_graphs: bool = False
    packs_weights: bool = False
    """Whether decoding reads a second copy of the weights, packed for the matmul kernel."""
    fused_norm: bool = False
    fused_weight_gradient: bool = False
    """Whether a bfloat16 matmul can add its result to a float32 total."""

    def flash_takes(self, head_dim: int, dtype_bytes: int) -> bool:
        return self.has_flash and dtype_bytes == 2 and head_dim <= 256

    def fla_takes(self, dtype_bytes: int) -> bool:
        """Whether a delta net may run on fla-core. Its matmuls would round float32 to TF32."""
        return self.has_triton and dtype_bytes == 2

    def widened_rows(self, width: int) -> int:
        return max(1, self.widened_elements // width)

    def logit_rows(self, vocab: int) -> int:
        return max(1, self.logit_elements // vocab)


CPU = DeviceTraits(
    own_memory=False,
    shares_cores=True,
    usable_share=0.9,
    paging=Paging(page_tokens=4, prefill_tokens=1024, burst_steps=1, pads_rows=False),
    vllm_paging=Paging(page_tokens=32, prefill_tokens=1024, burst_steps=1, pads_rows=False),
    widened_elements=2**17,  # fits a core's cache
    logit_elements=2**26,
    has_flash=False,
    has_triton=False,
    packs_weights=True,
)
CUDA = DeviceTraits(
    own_memory=True,
    shares_cores=False,
    usable_share=0.95,
    # The flash kernel takes no smaller pages.
    paging=Paging(page_tokens=256, prefill_tokens=8192, burst_steps=8, pads_rows=True),
    vllm_paging=Paging(page_tokens=16, prefill_tokens=8192, burst_steps=8, pads_rows=True),
    widened_elements=2**24,
    logit_elements=2**27,  # with fewer, passes over the head's float32 gradient would dominate
    has_flash=True,
    has_triton=True,
    allocator_gaps=1.35,
    workspace_bytes=2**27,  # cuBLAS has one workspace per stream and thread
    driver_bytes=2**30,  # an allowance for CUDA and NCCL, which has not been measured
    mask_copies=3,
    repeats_keys=True,
    gathers_pages=True,
    replays_graphs=True,
    fused_norm=True,
    fused_weight_gradient=True,
)
TRAITS = {"cpu": CPU, "cuda": CUDA}
