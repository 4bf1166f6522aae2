"""What to write here for a setting of TRL or verl."""

_OURS = {
    "actor.path": "model_name_or_path actor_rollout_ref.model.path",
    "reference.path": "teacher_model_name_or_path ref_model",
    "critic.path": "critic.model.path",
    "reward.path": "reward_model_name_or_path reward_model_path reward_model.model.path",
    "reward.function": "reward_funcs custom_reward_function.path custom_reward_function.name",
    "reward.weights": "reward_weights",
    "data.path": "dataset_name train_dataset train_files",
    "data.eval_path": "eval_dataset val_files",
    "data.subset": "dataset_config",
    "data.overlong": "filter_overlong_prompts truncation",
    "data.template_arguments": "chat_template_kwargs apply_chat_template_kwargs",
    "data.train_on": "assistant_only_loss",
    "batch_size": "train_batch_size per_device_train_batch_size "
    "generation_batch_size gradient_accumulation_steps",
    "context_length": "max_length max_seq_length max_model_len",
    "max_prompt_length": "data.max_prompt_length",
    "iterations": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "run_dir": "output_dir default_local_dir",
    "dtype": "bf16 torch_dtype",
    "algorithm=": "adv_estimator",
    "algorithm.group_size": "num_generations rollout.n",
    "algorithm.minibatches": "steps_per_generation num_iterations ppo_epochs "
    "ppo_mini_batch_size num_mini_batches",
    "algorithm.kl_coef": "kl_loss_coef use_kl_loss kl_ctrl.kl_coef",
    "algorithm.kl_coef (or algorithm.beta, for DPO)": "beta",
    "algorithm.kl_target": "target_kl",
    "algorithm.clip": "epsilon cliprange clip_ratio clip_ratio_low",
    "algorithm.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.dual_clip": "clip_ratio_c",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.gae_lambda": "lam",
    "algorithm.loss_mean": "loss_type loss_agg_mode",
    "algorithm.ratio": "importance_sampling_level",
    "algorithm.divide_by_deviation": "scale_rewards norm_adv_by_std_in_grpo",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.importance_cap": "vllm_importance_sampling_cap tis_imp_ratio_cap rollout_is_threshold",
    "algorithm.overlong_tokens": "overlong_buffer.len overlong_buffer_cfg.len",
    "algorithm.overlong_penalty": "penalty_factor",
    "generation.max_new_tokens": "max_completion_length max_response_length response_length",
    "generation.temperature": "temperature",
    "generation.stop": "stop_strings stop",
    "tools.environment": "environment_factory",
    "tools.max_turns": "max_tool_calling_iterations max_assistant_turns max_user_turns",
    "tools.max_output": "max_tool_response_length",
    "rollout.staleness": "staleness_threshold max_staleness",
    "rollout.round_tokens": "partial_rollout",
    "rollout.drop_equal_rewards": "filter_groups.enable",
    "rollout.max_rounds": "max_num_gen_batches",
    "optimizer.lr": "learning_rate optim.lr",
    "optimizer.critic_lr": "critic.optim.lr",
    "optimizer.beta1": "adam_beta1",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.max_grad_norm": "grad_clip",
    "optimizer.warmup_updates": "warmup_steps warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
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
    "cluster.nodes": "nnodes",
    "cluster.devices_per_node": "n_gpus_per_node",
    "plan.tp": "tensor_model_parallel_size",
    "plan.recompute": "gradient_checkpointing enable_gradient_checkpointing",
    "plan.micro_batch_tokens": "ppo_max_token_len_per_gpu",
    "plan.micro_batches": "ppo_micro_batch_size_per_gpu",
}
_BY_THEIRS = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}
_OTHER_MEANINGS = {
    "batch_size": ", which counts the prompts of a whole iteration",
    "algorithm.minibatches": ", which counts the updates per iteration, in one pass over the batch",
}


def our_name_for(key: str) -> str:
    """A hint, or nothing. The longest known ending decides, so any section may come before it."""
    parts = key.split(".")
    for start in range(len(parts)):
        if ours := _BY_THEIRS.get(".".join(parts[start:])):
            return f" Did you mean {ours}{_OTHER_MEANINGS.get(ours, '')}?"
    return ""
