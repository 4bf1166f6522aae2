"""The settings of TRL, verl and other systems: what to write here, or that we lack the feature."""

_OURS = {
    "actor.path": "model_name_or_path actor_rollout_ref.model.path pretrain",
    "actor.config": "override_config",
    "reference.path": "teacher_model_name_or_path ref_model",
    "critic.path": "critic.model.path",
    "reward.path": "reward_model_name_or_path reward_model_path reward_model.model.path "
    "reward_model.model_path",
    "reward.function": "reward_funcs custom_reward_function.path custom_reward_function.name",
    "reward.weights": "reward_weights",
    "data.path": "dataset_name train_dataset train_files",
    "data.eval_path": "eval_dataset val_files",
    "data.subset": "dataset_config",
    "data.overlong": "filter_overlong_prompts truncation",
    "data.template_arguments": "chat_template_kwargs apply_chat_template_kwargs",
    "data.train_on": "assistant_only_loss",
    "data.weights": "data.probabilities prompt_data_probs dataset_probs interleave_probs",
    "batch_size": "train_batch_size per_device_train_batch_size "
    "generation_batch_size gradient_accumulation_steps",
    "context_length": "max_length max_seq_length max_model_len",
    "max_prompt_length": "data.max_prompt_length",
    "iterations": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "run_dir": "output_dir default_local_dir",
    "dtype": "bf16 torch_dtype",
    "algorithm=": "adv_estimator",
    "algorithm.group_size": "num_generations rollout.n generation.n n_samples_per_prompt",
    "algorithm.minibatches": "steps_per_generation num_iterations ppo_epochs "
    "ppo_mini_batch_size num_mini_batches",
    "algorithm.kl_coef": "kl_loss_coef use_kl_loss use_kl_in_reward kl_ctrl.kl_coef",
    "algorithm.kl_coef (or algorithm.beta, for DPO)": "beta",
    "algorithm.kl_target": "target_kl",
    "algorithm.clip": "epsilon cliprange clip_ratio clip_ratio_low clip_low epsilon_low eps_clip",
    "algorithm.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.dual_clip": "clip_ratio_c",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.gae_lambda": "lam",
    "algorithm.loss_mean": "loss_type loss_agg_mode",
    "algorithm.ratio": "importance_sampling_level",
    "algorithm.divide_by_deviation": "scale_rewards norm_adv_by_std_in_grpo",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.importance_cap": "vllm_importance_sampling_cap tis_imp_ratio_cap rollout_is "
    "rollout_is_threshold",
    "algorithm.replay_routing": "enable_rollout_routing_replay",
    "algorithm.overlong_tokens": "overlong_buffer.len overlong_buffer_cfg.len",
    "algorithm.overlong_penalty": "penalty_factor",
    "algorithm.mask_truncated": "mask_truncated_completions overlong_filtering",
    "algorithm.loss": "policy_loss.loss_mode tau_pos tau_neg sapo_temperature_pos sapo_temperature_neg",
    "algorithm.advantage": "multi_objective_aggregation gdpo_reward_keys",
    "generation.max_new_tokens": "max_completion_length max_response_length response_length",
    "generation.temperature": "temperature",
    "generation.top_p": "rollout.top_p",
    "generation.top_k": "rollout.top_k",
    "generation.stop": "stop_strings stop",
    "generation.engine": "use_vllm rollout.name",
    "generation.drafter": "speculative_config",
    "generation.quantization": "quantization",
    "tools.functions": "multi_turn multi_turn.enable tool_config_path",
    "tools.environment": "environment_factory",
    "tools.max_turns": "max_tool_calling_iterations max_assistant_turns max_user_turns",
    "tools.max_output": "max_tool_response_length",
    "agent.function": "agent_func_path agent_loop_config_path default_agent_loop "
    "custom_generate_function_path rollout_func",
    "rollout.staleness": "staleness_threshold max_staleness",
    "rollout.round_tokens": "partial_rollout",
    "rollout.drop_equal_rewards": "filter_groups.enable",
    "rollout.max_rounds": "max_num_gen_batches",
    "optimizer.lr": "learning_rate optim.lr actor.lr actor_learning_rate",
    "optimizer.critic_lr": "critic.optim.lr critic_learning_rate",
    "optimizer.beta1": "adam_beta1",
    "optimizer.beta1 and optimizer.beta2": "betas adam_betas",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.max_grad_norm": "grad_clip clip_grad",
    "optimizer.warmup_updates": "warmup_steps warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
    "optimizer.final_lr_ratio": "min_lr min_lr_ratio",
    "optimizer.decay": "lr_scheduler_type warmup_style",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep",
    "evaluation.every": "eval_steps test_freq",
    "evaluation.at_start": "eval_on_start val_before_train",
    "evaluation.responses": "num_generations_eval val_kwargs.n",
    "evaluation.temperature": "val_kwargs.temperature",
    "export.keep_best": "load_best_model_at_end",
    "lora.rank": "lora_r lora.r lora_rank use_peft",
    "lora.alpha": "lora_alpha",
    "lora.targets": "lora_target_modules target_modules",
    "lora.path": "lora_adapter_path",
    "logging.wandb_project": "report_to project_name",
    "logging.tensorboard or logging.wandb_project": "trainer.logger",
    "logging.samples": "rollout_data_dir",
    "evaluation.samples": "log_val_generations",
    "run_dir (and `real-hpc resume` to continue a run)": "resume_mode resume_from_path",
    "cluster.nodes": "nnodes",
    "cluster.devices_per_node": "n_gpus_per_node",
    "plan.tp": "tensor_model_parallel_size",
    "plan.pp": "pipeline_model_parallel_size",
    "plan.ep": "expert_model_parallel_size expert_parallel_size",
    "plan.cp": "context_parallel_size ulysses_sequence_parallel_size ring_attn_size",
    "plan.zero3": "zero_stage deepspeed fsdp fsdp_config",
    "plan.recompute": "gradient_checkpointing enable_gradient_checkpointing",
    "plan.micro_batch_tokens": "ppo_max_token_len_per_gpu",
    "plan.micro_batches": "ppo_micro_batch_size_per_gpu",
}
_OUR_KEY_BY_THEIRS = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}
_OTHER_MEANINGS = {
    "agent.function": ", which names an async function that plays an episode against a chat endpoint",
    "batch_size": ", which counts the prompts of a whole iteration",
    "algorithm.minibatches": ", which counts the updates per iteration, in one pass over the batch",
    "algorithm.loss": ", which names a function, such as real_hpc.examples.sapo:sapo",
    "algorithm.advantage": ", which names a function, such as real_hpc.examples.gdpo:gdpo",
}
_EXAMPLES = {"sapo": "algorithm.loss", "gdpo": "algorithm.advantage"}
_UNSUPPORTED_ALGORITHMS = (
    "vapo gmpo gpg gfpo gigpo opo papo prime reinforce reinforce_plus_plus reinforce++ "
    "reinforce_baseline reinforce_plus_plus_baseline grpo_passk clip_cov kl_cov bnpo luspo vespo dppo srpo "
    "spo sppo spin kto orpo simpo cpo ipo bco xpo nash_md online_dpo iterative_dpo gkd prm raft a2c trpo "
    "sdpo sdft minillm reinforce_pp"
)
_UNSUPPORTED_FEATURES = {
    "an auxiliary loss on the routers": "router_aux_loss_coef moe_aux_loss_coeff",
    "training quantized weights": "load_in_4bit load_in_8bit fp8",
    "training in float16": "fp16",
    "sampling with a penalty or a minimum": "min_p repetition_penalty presence_penalty frequency_penalty "
    "min_new_tokens min_tokens",
    "validation with its own top-p, top-k or length": "evaluation.top_p evaluation.top_k "
    "evaluation.max_new_tokens val_kwargs.top_p val_kwargs.top_k",
    "beam search": "num_beams",
    "dropout": "lora.dropout lora_dropout",
    "DoRA": "use_dora lora.dora",
    "fully training some modules beside adapters": "modules_to_save",
    "an optimizer other than AdamW": "optimizer.name optimizer.type optimizer.momentum",
    "updating the reference": "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha",
    "choosing the KL estimator": "kl_loss_type kl_estimator kl_penalty",
    "training only on tokens of high entropy": "top_entropy_quantile",
    "label smoothing": "label_smoothing",
    "a warmup of the critic alone": "critic_warmup",
    "running a checkpoint's own code": "trust_remote_code",
    "uploading to the Hub": "push_to_hub",
}
_FEATURE_BY_KEY = {key: feature for feature, keys in _UNSUPPORTED_FEATURES.items() for key in keys.split()}


def _look_up(key: str, known: dict[str, str]) -> str | None:
    """The key's longest known ending decides, so any section may come before that ending."""
    while key and key not in known:
        key = key.partition(".")[2]
    return known.get(key)


def our_name_for(key: str) -> str:
    """Returns a hint that names our setting, or an empty text."""
    ours = _look_up(key, _OUR_KEY_BY_THEIRS)
    return f" Did you mean {ours}{_OTHER_MEANINGS.get(ours, '')}?" if ours else ""


def example_for(algorithm: str) -> str | None:
    """The overrides for an algorithm that ships as an example function."""
    name = algorithm.lower()
    return f"algorithm=grpo {_EXAMPLES[name]}=real_hpc.examples.{name}:{name}" if name in _EXAMPLES else None


def is_unsupported_algorithm(name: str) -> bool:
    return name.lower().replace("-", "_") in _UNSUPPORTED_ALGORITHMS.split()


def unsupported_feature(key: str) -> str | None:
    return _look_up(key, _FEATURE_BY_KEY)
