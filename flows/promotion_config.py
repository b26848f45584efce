"""The `[promotion]` table."""

from ..rl_core.config import Config


class PromotionConfig(Config):
    pass
