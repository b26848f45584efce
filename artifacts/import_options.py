"""How to read another tool's data: `[demos.options]`. Imports nothing heavy."""

from ..rl_core.config import Config


class ImportOptions(Config):
    pass
