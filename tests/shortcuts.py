"""Spare the tests' own process work that libraries repeat, and that no check depends on.

The commands, workers and servers that tests start take none of these shortcuts.
"""

import contextlib
import functools
import os
import sqlite3
import sys

from threadpoolctl import threadpool_limits

_dialects, _compiled = {}, {}


def for_every_test():
    """Call once the tests have been imported."""
    # A quarter of a small run is spent waiting for the disk, and no test cuts the power.
    os.fsync = lambda _: None
    threadpool_limits(1)  # tiny problems gain nothing from more
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def for_mlflow():
    import sqlalchemy
    from mlflow.store.db import utils

    sqlalchemy.event.listen(sqlalchemy.Pool, "connect", _commit_without_waiting)
    sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", _share_compiled_statements)
    # For each new workspace, it would import all its migrations again.
    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)


def for_onnx():
    """torch builds its table of operators anew for each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def _commit_without_waiting(connection, _):
    if isinstance(connection, sqlite3.Connection):
        with contextlib.suppress(sqlite3.DatabaseError):  # damage is for demoflow to find
            connection.execute("PRAGMA synchronous = OFF")


def _share_compiled_statements(connection):
    """Each workspace has an engine of its own, and the cache's keys hold the engine's dialect."""
    connection.dialect = _dialects.setdefault(type(connection.dialect), connection.dialect)
    connection.execution_options(compiled_cache=_compiled)
