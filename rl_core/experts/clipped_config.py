from .ppo_config import BasePPOConfig

ClippedConfig = BasePPOConfig
