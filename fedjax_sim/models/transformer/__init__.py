"""One Transformer, and the Hugging Face checkpoints and PEFT adapters that it reads."""
