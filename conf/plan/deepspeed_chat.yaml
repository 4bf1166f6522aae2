name: deepspeed_chat
