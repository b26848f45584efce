"""The `[schedule]` table."""

from ..rl_core.config import Config


class ScheduleConfig(Config):
    pass
