import ast
import gc
from functools import partial

from demoflow.rl_core.usercode.syntax import parse_source


def test_a_finalizer_that_parses_does_not_break_a_parse(request):
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            ast.parse("1")

    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(1000)  # far fewer objects than the tree has
    gc.collect(0)
    Cycle()
    assert parse_source(b"import a\n" + b"x = [1, 2]\n" * 1000).imports[0].name == "a"
