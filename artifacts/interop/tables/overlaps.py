"""Exports overlap: find the rows of `steps` that another shard holds too."""

from ....rl_core.base.errors import DamagedError
from ..import_options import option
from .files import Table

DATED = 1e8  # a clock that is never below this tells the date, so it does not start again

FIRST_CLASH = """
    SELECT min((shard, line)) OVER (PARTITION BY unit, time) AS first, shard, line
    FROM hashed WHERE time NOTNULL
    QUALIFY first[1] < shard AND shard = min(shard) OVER (PARTITION BY content)
    ORDER BY shard, line LIMIT 1
"""
REPEATED_ROWS = """
    SELECT shard, line FROM hashed WHERE time NOTNULL
    QUALIFY shard > min(shard) OVER (PARTITION BY content)
"""
# With no clock, rows may be alike by chance. So two shards that share a row of a unit are laid
# side by side at that row. All such pairs must agree all along, for three rows on average unless
# every unit that is in two shards is repeated. The shard that starts later gives way.
REPEATED_RUNS = """
    WITH numbered AS MATERIALIZED (
        SELECT *, row_number() OVER (PARTITION BY unit, shard ORDER BY line) AS n FROM hashed
    ), shared AS (
        SELECT unit, lag(shard) OVER alike AS a, shard AS b, lag(n) OVER alike - n AS shift
        FROM (FROM numbered QUALIFY count(*) OVER (PARTITION BY content, shard) = 1)
        WINDOW alike AS (PARTITION BY content ORDER BY shard)
    ), shifts AS (
        SELECT unit, a, b, min(shift) AS shift FROM shared WHERE a NOTNULL GROUP BY ALL
    ), moved AS MATERIALIZED (
        SELECT s.*, line, content, n + shift AS n
        FROM shifts s JOIN numbered y ON y.unit = s.unit AND y.shard = b
    ), pairs AS MATERIALIZED (
        SELECT if(shift < 0, a, b) AS shard, if(shift < 0, x.line, y.line) AS line,
            x.content = y.content AS same
        FROM moved y JOIN numbered x ON x.unit = y.unit AND x.shard = a AND x.n = y.n
    )
    SELECT DISTINCT shard, line FROM pairs
    WHERE (SELECT bool_and(same) AND count(*) >= 3 FROM pairs) AND (
        (SELECT count(*) FROM pairs) >= 3 * (SELECT count(*) FROM shifts)
        OR (SELECT count(DISTINCT (unit, b)) FROM shifts)
            = (SELECT count(DISTINCT (unit, shard)) - count(DISTINCT unit) FROM hashed)
    )
"""


def drop_overlaps(table: Table, units: list[str], timed: bool) -> int:
    """Returns how many rows are left out."""
    unit = f"hash({', '.join(units) or 0})"
    table.sql.execute(
        f"CREATE TABLE hashed AS SELECT shard, line, {unit} AS unit, v[-1] AS time, "
        f"hash({unit}, v) AS content FROM steps"
    )
    if timed and (clash := table.one(FIRST_CLASH)):
        if not (units and table.one(f"SELECT min(time) > {DATED} FROM hashed")[0]):
            return 0  # each file has its own clock, or its own unit
        raise DamagedError(
            f"It has one unit and time in {table.place(*clash[0])} and in "
            f"{table.place(*clash[1:])}, with other values. If one file corrects the other, keep "
            f"only the right rows. If their units differ, add file to {option('episode_key')}."
        )
    repeats = REPEATED_ROWS if timed else REPEATED_RUNS
    return table.one(
        f"DELETE FROM steps USING ({repeats}) r WHERE steps.shard = r.shard AND steps.line = r.line"
    )[0]
