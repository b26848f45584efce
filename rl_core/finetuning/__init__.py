"""Fine-tuning by RL: a student that improves its `init` in the env."""
