"""One transformer, and its mapping to Hugging Face checkpoints."""
