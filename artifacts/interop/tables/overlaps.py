"""How a table's shards relate: copies, overlapping exports, reused ids, and their order."""

import re
from collections.abc import Callable

from ....rl_core.base.errors import DamagedError, InputError
from ..import_options import option
from .cells import Reader
from .columns import row_of
from .files import MAX_LINES, Table
from .names import EPISODE_ID, usual
from .roles import Roles

DATED = 1e8  # a clock that is never below this tells the date, so it does not start again

FIRST_CLASH = """
    SELECT min(place) OVER same_time, place FROM hashed WHERE time NOTNULL
    WINDOW same_time AS (PARTITION BY unit, time)
    QUALIFY shard > min(shard) OVER same_time AND shard = min(shard) OVER (PARTITION BY content)
    ORDER BY place LIMIT 1
"""
REPEATED_ROWS = """
    SELECT place FROM hashed WHERE time NOTNULL
    QUALIFY shard > min(shard) OVER (PARTITION BY content)
"""
# With no clock, rows may be alike by chance. So two shards that share a row of a unit are laid
# side by side at that row. All such pairs must agree all along, for three rows on average unless
# every unit that is in two shards is repeated. The shard that starts later gives way.
REPEATED_RUNS = """
    WITH numbered AS MATERIALIZED (
        SELECT *, row_number() OVER (PARTITION BY unit, shard ORDER BY place) AS n FROM hashed
    ), shared AS (
        SELECT unit, lag(shard) OVER alike AS a, shard AS b, lag(n) OVER alike - n AS shift
        FROM (FROM numbered QUALIFY count(*) OVER (PARTITION BY content, shard) = 1)
        WINDOW alike AS (PARTITION BY content ORDER BY shard)
    ), shifts AS (
        SELECT unit, a, b, min(shift) AS shift FROM shared WHERE a NOTNULL GROUP BY ALL
    ), moved AS MATERIALIZED (
        SELECT s.*, place, content, n + shift AS n
        FROM shifts s JOIN numbered y ON y.unit = s.unit AND y.shard = b
    ), pairs AS MATERIALIZED (
        SELECT if(shift < 0, x.place, y.place) AS place, x.content = y.content AS same
        FROM moved y JOIN numbered x ON x.unit = y.unit AND x.shard = a AND x.n = y.n
    )
    SELECT place FROM pairs
    WHERE (SELECT bool_and(same) AND count(*) >= 3 FROM pairs) AND (
        (SELECT count(*) FROM pairs) >= 3 * (SELECT count(*) FROM shifts)
        OR (SELECT count(DISTINCT (unit, b)) FROM shifts)
            = (SELECT count(DISTINCT (unit, shard)) - count(DISTINCT unit) FROM hashed)
    )
"""
# Each file lists whole episodes one after another, from the same first id.
IDS_START_AGAIN = """
    WITH episodes AS (
        SELECT shard, unit, min(place) AS start, max(place) AS stop, count(*) AS size
        FROM steps GROUP BY ALL
    ), files AS (
        SELECT arg_min(unit, start) AS first, count(*) AS ids FROM episodes GROUP BY shard
    )
    SELECT (SELECT bool_and(stop - start < size) AND avg(size) >= 3 FROM episodes)
        AND (SELECT count(DISTINCT first) = 1 AND max(ids) > 1 FROM files)
"""


def drop_overlaps(table: Table, roles: Roles, warn: Callable[[str], None]) -> None:
    """Delete the rows of `steps` that another shard holds too."""
    _drop_copies(table, warn)
    table.sql.execute(
        "CREATE VIEW hashed AS "
        "SELECT shard, place, unit, v[-1] AS time, hash(unit, v) AS content FROM steps"
    )
    if roles.time and (clash := table.one(FIRST_CLASH)):
        if not (roles.units and table.one(f"SELECT min(time) > {DATED} FROM hashed")[0]):
            return  # each file has its own clock, or its own unit
        raise DamagedError(
            f"It has one unit and time in {' and in '.join(map(table.where, clash))}, with other "
            "values. If one file corrects the other, keep only the right rows. If their units "
            f"differ, add file to {option('episode_key')}."
        )
    repeats = REPEATED_ROWS if roles.time else REPEATED_RUNS
    if count := table.one(f"DELETE FROM steps WHERE place IN ({repeats})")[0]:
        warn(f"{count:,} rows repeat those of another file, and are read once.")


def _drop_copies(table: Table, warn: Callable[[str], None]) -> None:
    """Such as `a.csv` beside `a.parquet` or `a (1).csv`, if it holds the same steps."""
    query = f"SELECT shard, sum(hash(place % {MAX_LINES}, unit, v::FLOAT[])) FROM steps GROUP BY 1"
    originals: dict[tuple[str, int], str] = {}
    for shard, content in sorted(table.sql.execute(query).fetchall()):
        file = table.files[shard]
        stem = re.sub(r"(?i)(\.[a-z]\w*)+$|[ _-]*(\(\d+\)|\(?copy\)?)(?=\.)", "", file)
        if (original := originals.setdefault((stem, content), file)) != file:
            table.sql.execute(f"DELETE FROM steps WHERE shard = {shard}")
            warn(f"{file} is a copy of {original}, and is left out.")


def ids_start_again(table: Table, roles: Roles) -> bool:
    are_ids = all(re.fullmatch(EPISODE_ID, column.name, re.IGNORECASE) for column in roles.units)
    return bool(roles.units and are_ids and not roles.time and table.one(IDS_START_AGAIN)[0])


def check_file_order(table: Table, reader: Reader) -> None:
    """With no time key, a unit's files are joined by name, which these dates may contradict."""
    dates = [name for name in table.names if reader.kind(name) == "dates"]
    if not (names := usual(dates, "time_key") or dates or usual(table.names, "time_key")):
        return
    try:
        time = reader.time(names[:1])
    except InputError:  # dates that can be read two ways show nothing
        return
    shards = table.one(f"""
        WITH spans AS (
            SELECT unit, shard, min(time) AS start, max(time) AS stop
            FROM steps JOIN (SELECT place, ({row_of([time])})[1] AS time FROM cells) USING (place)
            WHERE time > {DATED} GROUP BY ALL
        )
        SELECT arg_max(shard, start) OVER earlier, shard FROM spans
        WINDOW earlier AS (PARTITION BY unit ORDER BY shard)
        QUALIFY stop < max(start) OVER earlier ORDER BY ALL LIMIT 1
    """)
    if shards:
        first, second = (table.files[shard] for shard in shards)
        raise InputError(
            f"By their names, {second} would follow {first}, but its '{time.name}' is earlier. Set "
            f"{option('time_key')} to {time.name}, or add file to {option('episode_key')} if each "
            "file has its own episodes."
        )
