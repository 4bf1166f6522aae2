"""The typed configuration. `python docs/configuration.py` writes its page from these docstrings."""

from dataclasses import dataclass, field
from typing import Any

from real_hpc.bounds import not_negative, one_of, positive

GPU_REQUESTS = ("gres", "gpus-per-node", "gpus", "none")
PLANS = ("search", "heuristic", "symmetric", "deepspeed_chat", "openrlhf", "nemo_aligner", "verl")
LARGEST_SEED = 2**31 - 1


@dataclass
class ModelConfig:
    path: str | None = None
    """A hub name or a folder. Without one, `config` gives a model with random weights."""
    config: dict[str, Any] | None = None
    """The contents of a config.json. Presets carry one, so `real-hpc plan` downloads nothing."""


@dataclass
class RewardConfig(ModelConfig):
    function: Any = None
    """`file.py:name`, `module:name`, `gsm8k` or `gsm8k_format`, or a list of these."""
    weights: list[float] | None = None
    """A weight for each function; 1 each by default."""
    model_weight: float = 1.0
    """The weight of the reward model's score in the sum."""
    label: str | None = None
    """For a classifier with several labels, the one whose probability is the reward; the last by default."""
    timeout_seconds: float = positive(60.0)
    """The time that a function gets for one prompt's responses."""
    workers: int = positive(2)
    """Processes that run the functions, for each data-parallel replica."""
    trial: bool = True
    """Call each function once before queueing. Turn this off for one that only works on compute nodes."""
    error_score: float | None = None
    """The value of a function that raises, hangs or returns nonsense. By default the run stops instead."""


@dataclass
class AlgorithmConfig:
    name: str = "ppo"
    """Set by `algorithm=`."""
    file: str | None = None
    """`file.py` or `file.py:name` of your own `@auto` algorithm."""
    options: dict[str, Any] = field(default_factory=dict)
    """Free settings for your own algorithm, as in `+algorithm.options.keep=2`."""
    minibatches: int = positive(1)
    """Updates an iteration."""
    group_size: int = positive(1)
    """Responses a prompt."""
    kl_coef: float = not_negative(0.0)
    """The weight of the KL penalty. At 0, only PPO still runs the reference model."""
    kl_target: float | None = positive(None)
    """PPO: adapt `kl_coef` toward this KL a response."""
    kl_horizon: int = positive(10000)
    """PPO: responses over which the adaptive coefficient changes by up to 20%."""
    clip: float = positive(0.2)
    """The clipping range of the policy ratio."""
    clip_high: float | None = positive(None)
    """A separate upper range (clip-higher)."""
    value_clip: float = positive(0.2)
    """PPO: how far a value may move in an iteration before its loss is clipped."""
    reward_clip: float | None = positive(None)
    """Clamp scores to plus or minus this."""
    gamma: float = not_negative(1.0, at_most=1)
    """PPO: the discount."""
    gae_lambda: float = not_negative(0.95, at_most=1)
    """PPO: the lambda of generalised advantage estimation."""
    whiten_advantages: bool = True
    """PPO: scale advantages to mean 0 and deviation 1 over the batch."""
    divide_by_deviation: bool = True
    """GRPO: divide advantages by their group's standard deviation."""
    loss_mean: str = one_of("token", "sequence", default="token")
    """`token` averages over all tokens; `sequence` within each response first."""
    beta: float = positive(0.1)
    """DPO: the scale of the implicit reward."""


@dataclass
class DataConfig:
    path: str | None = None
    """A file, a saved data set's folder, or a hub data set. By default, a small embedded set."""
    eval_path: str | None = None
    """Held-out rows, in the same form."""
    split: str = "train"
    """The split of a Hugging Face data set."""
    eval_split: str = "test"
    """The split for `eval_path`."""
    subset: str | None = None
    """The configuration of a hub data set."""
    prompt_key: str | None = None
    """By default, the first of prompt, input, question, instruction, query and problem."""
    completion_key: str | None = None
    """By default, the first of completion, response, output and answer."""
    chosen_key: str = "chosen"
    """The better response of a pair."""
    rejected_key: str = "rejected"
    """The worse response of a pair."""
    label_key: str | None = None
    """A column that says which is better: 1 for `chosen_key`, 2 for `rejected_key`."""
    chat: bool = False
    """Send plain-text prompts through the chat template as a user's message. Message lists always are."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's template."""
    encoding: str | None = None
    """The text encoding, for a file where it cannot be told."""
    delimiter: str | None = None
    """The CSV delimiter, for a file where it cannot be told."""
    overlong: str = one_of("refuse", "drop", default="refuse")
    """What happens to a row over the length limit: `refuse` the file, or `drop` and count the row."""
    shuffle: bool = True
    """Take rows in a new seeded order each epoch."""
    synthetic: bool = False
    """Set by `data=synthetic`."""


@dataclass
class GenerationConfig:
    max_new_tokens: int | None = positive(None)
    """Half the context by default."""
    temperature: float = not_negative(1.0)
    """0 is greedy."""
    top_k: int = not_negative(0)
    """0 keeps every token."""
    top_p: float = positive(1.0, at_most=1)
    """1 keeps every token."""
    ignore_eos: bool = False
    """Always generate `max_new_tokens`."""
    plain_sampling: bool = False
    """Sample without the penalties and bans in a checkpoint's generation_config.json."""


@dataclass
class OptimizerConfig:
    lr: float = not_negative(1e-6)
    """AdamW's peak learning rate."""
    critic_lr: float | None = not_negative(None)
    """The critic's; `lr` by default."""
    beta1: float = not_negative(0.9, at_most=0.999999)
    """Decay of the first moment."""
    beta2: float = not_negative(0.999, at_most=0.999999)
    """Decay of the second moment."""
    eps: float = positive(1e-8)
    """Added to the denominator."""
    weight_decay: float = not_negative(0.0)
    """Applies to matrices, not to norms and biases."""
    max_grad_norm: float = not_negative(1.0)
    """0 turns clipping off."""
    warmup_updates: int = not_negative(0)
    """Updates over which the rate rises linearly."""
    decay: str = one_of("constant", "linear", "cosine", default="constant")
    """`constant`, `linear` or `cosine`, over the rest of the run."""
    final_lr_ratio: float = not_negative(0.0, at_most=1)
    """Where the decay ends, as a share of the peak."""


@dataclass
class StageConfig:
    partition: str | None = None
    """In place of the cluster's."""
    account: str | None = None
    """In place of the cluster's."""
    qos: str | None = None
    """In place of the cluster's."""
    constraint: str | None = None
    """In place of the cluster's."""
    gpu_request: str | None = one_of(*GPU_REQUESTS, default=None)
    """In place of the cluster's."""
    memory_gb: int | None = None
    """Host memory a node."""
    time_minutes: int | None = None
    """The stage's time limit."""
    cpus_per_task: int | None = None
    """Cores a rank."""
    directives: dict[str, str] = field(default_factory=dict)
    """More sbatch options, as in `+cluster.execute.directives.reservation=team`."""


@dataclass
class HardwareConfig:
    name: str = "custom"
    """The device's name in reports."""
    tflops: float = positive(0.0)
    """Dense 16-bit peak of one device."""
    memory_gb_per_s: float = positive(0.0)
    """Device memory bandwidth."""
    link_gb_per_s: float = positive(0.0)
    """One device's bandwidth to the others in its node, in one direction."""
    network_gb_per_s: float = positive(0.0)
    """One device's share of the bandwidth to other nodes, in one direction."""
    host_gb_per_s: float = positive(25.0)
    """Bandwidth between a device and host memory."""
    host_memory_gb: float | None = positive(None)
    """A node's host memory in GiB. It limits offloading for a job that asks for all, with `memory_gb=0`."""


@dataclass
class ClusterConfig:
    launcher: str = one_of("local", "slurm", default="local")
    """`local` or `slurm`; set by `cluster=`."""
    nodes: int = positive(1)
    """`local` stands several up on one machine."""
    devices_per_node: int | None = positive(None)
    """Ranks a node. `local` defaults to its GPUs, or to two CPU ranks."""
    device: str = one_of("auto", "cpu", "cuda", default="auto")
    """`cpu` or `cuda`; `local` also has `auto`."""
    device_memory_gb: float | None = positive(None)
    """In GiB. By default, what this machine or the profile reports."""
    usable_memory: float | None = positive(None)
    """The share that a plan may fill: by default 0.95 of a GPU, with its context and NCCL, or 0.9 on CPU."""
    hardware: HardwareConfig | None = None
    """A data sheet, which lets `real-hpc plan` work without a measured profile."""
    partition: str | None = None
    """For profiling and execution."""
    cpu_partition: str | None = None
    """For the search; `partition` by default."""
    account: str | None = None
    """For all stages."""
    qos: str | None = None
    """For all stages."""
    constraint: str | None = None
    """For profiling and execution."""
    gpu_request: str = one_of(*GPU_REQUESTS, default="gres")
    """How GPUs are asked for: `gres`, `gpus-per-node`, `gpus` or `none`."""
    gpu_type: str | None = None
    """As in `--gres=gpu:TYPE:8`."""
    time_minutes: int = positive(240)
    """The execution job's limit. The job requeues itself until the run is done."""
    signal_seconds: int = positive(120)
    """How long before the limit Slurm warns a job; at most a sixth of the limit."""
    allocation: str = one_of("auto", "new", "current", default="auto")
    """`new` submits jobs, `current` runs in this allocation, and `auto` does so if it is large enough."""
    template_dir: str | None = None
    """A folder of templates that replace or extend ours."""
    python: str | None = None
    """The interpreter on compute nodes; this one by default."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables that the scripts export. Secrets are refused: jobs inherit those from your shell."""
    site: dict[str, Any] = field(default_factory=dict)
    """Free values for a site's templates."""
    profile: StageConfig = field(default_factory=StageConfig)
    search: StageConfig = field(default_factory=StageConfig)
    execute: StageConfig = field(default_factory=StageConfig)

    @property
    def node_size(self) -> int:
        assert self.devices_per_node is not None
        return self.devices_per_node

    @property
    def world_size(self) -> int:
        return self.nodes * self.node_size


@dataclass
class PlanConfig:
    name: str = one_of(*PLANS, default="search")
    """Set by `plan=`."""
    file: str | None = None
    """A plan.json to run as it is."""
    seconds: float = positive(30.0)
    """The search's budget."""
    early_stop: bool = True
    """Stop once the search has stopped improving."""
    seed: int = not_negative(0, at_most=LARGEST_SEED)
    """The search's seed."""
    tp: int = positive(1)
    """`symmetric`: the tensor-parallel degree."""
    pp: int = positive(1)
    """`symmetric`: pipeline stages."""
    micro_batches: int = positive(1)
    """`symmetric`: micro-batches."""
    recompute: bool = False
    """`symmetric`: recompute activations in training."""
    cache_tokens: int | None = positive(None)
    """`symmetric`: tokens in the KV cache of one generation replica. By default `micro_batches` sets it."""

    @property
    def needs_profile(self) -> bool:
        return self.file is None and self.name != "symmetric"


@dataclass
class ProfileConfig:
    cache_dir: str = "~/.cache/real-hpc/profiles"
    """Where profiles are kept between runs. Compute nodes must see it."""


@dataclass
class CheckpointConfig:
    every: int = not_negative(20)
    """Iterations between checkpoints. With 0, only a run's end and a job's end save one."""
    keep: int = positive(2)
    """How many are kept."""


@dataclass
class EvaluationConfig:
    every: int = positive(10)
    """Iterations between passes over `data.eval_path`. The last iteration has one too."""


@dataclass
class LoggingConfig:
    samples: int = 64
    """Responses an iteration in samples.jsonl; -1 keeps all."""
    tensorboard: bool = True
    """Write event files to tensorboard/."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project."""
    wandb_mode: str = one_of("offline", "online", default="offline")
    """`offline`, to sync later, or `online`."""


@dataclass
class RuntimeConfig:
    stuck_seconds: float | None = positive(None)
    """End the job when no step ends for this long. By default ten times the longest wait, at least 600."""
    silence_seconds: float = positive(60.0)
    """End the job when a rank gives no sign of life for this long."""
    startup_seconds: float = positive(3600.0)
    """The limit for loading, and by default for each step of a job's first iteration."""


@dataclass
class Config:
    format: int = 1
    """The version of config.yaml."""
    run_dir: str | None = None
    """By default, a new folder under runs/."""
    iterations: int | None = positive(None)
    """By default, one pass over the data."""
    batch_size: int = positive(64)
    """Prompts or rows an iteration."""
    tokens_per_iteration: int | None = positive(None)
    """Sets `batch_size` to this over `context_length`, which holds a context sweep's work constant."""
    context_length: int = positive(1024)
    """The limit for a prompt and its response together."""
    max_prompt_length: int | None = positive(None)
    """Half the context by default, when responses are generated."""
    seed: int = not_negative(0, at_most=LARGEST_SEED)
    """Seeds data order, sampling and random weights."""
    dtype: str | None = one_of("float32", "bfloat16", default=None)
    """`float32` or `bfloat16`. By default bfloat16 on CUDA and float32 on CPU."""
    actor: ModelConfig = field(default_factory=ModelConfig)
    reference: ModelConfig = field(default_factory=ModelConfig)
    critic: ModelConfig = field(default_factory=ModelConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    data: DataConfig = field(default_factory=DataConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
