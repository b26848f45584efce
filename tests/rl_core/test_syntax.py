import ast
import gc

from demoflow.rl_core.usercode.syntax import parse_source


def test_a_finalizer_that_parses_does_not_break_a_parse():
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            ast.parse("1")

    gc.collect()
    Cycle()
    assert parse_source(b"import a\n" + b"x = [1, 2]\n" * 10_000).imports[0].name == "a"
