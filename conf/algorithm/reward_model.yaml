name: reward_model
