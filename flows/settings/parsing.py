from ...rl_core.base.parsing import nested_models, parse

__all__ = ["nested_models", "parse"]
