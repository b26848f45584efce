"""A flag that stays set to the end of its unit's rows ends one episode, and not one in each row."""

from typing import Literal

from ....rl_core.base.errors import InputError
from .files import Table

FEWEST_ROWS = 3  # fewer may well be episodes of one step
NOTES = {
    "outcome": "'{}' is set in all of a unit's rows or in none, so only the last ends it.",
    "padding": "'{}' stays set after an episode's end, and those rows are left out as padding.",
}


def settle_flag(
    table: Table, name: str, at: int, unit: str, order: str, acted: str, rewarded: str
) -> Literal["outcome", "padding"] | None:
    """Mends `steps`, where the flag is `v[at]`, and says why the flag stayed set.

    `acted` and `rewarded` are SQL for whether a row has an action, and a reward.
    A log of one-step episodes stays as it is: its flag is set everywhere, or is cleared again.
    """
    table.sql.execute(
        f"CREATE OR REPLACE TABLE flags AS SELECT shard, line, v[{at}] = 1 AS flag, "
        f"{rewarded} AS rewarded, lag(v[{at}] = 1) OVER unit AS before, "
        f"lead(line) OVER unit NOTNULL AS goes_on FROM steps WHERE v[{at}] NOTNULL AND {acted} "
        f"WINDOW unit AS (PARTITION BY {unit} ORDER BY {order})"
    )
    again, unset, rises, falls, late = table.one(
        "SELECT count(*) FILTER (flag AND before), bool_or(NOT flag), bool_or(flag > before), "
        "bool_or(flag < before), min((shard, line)) FILTER (before AND rewarded) FROM flags"
    )
    if again < FEWEST_ROWS or falls or not unset:
        return None
    rows = "steps.shard = flags.shard AND steps.line = flags.line AND flag"
    if not rises:
        cleared = f"list_transform(v, lambda x, i: if(i = {at}, 0, x))"
        table.sql.execute(f"UPDATE steps SET v = {cleared} FROM flags WHERE {rows} AND goes_on")
        return "outcome"
    if late:
        raise InputError(
            f"'{name}' stays set after an episode's end, yet {table.place(*late)} has a "
            "reward. Delete such rows if they are padding, or set the flag only in each "
            "episode's last row."
        )
    table.sql.execute(f"DELETE FROM steps USING flags WHERE {rows} AND before")
    return "padding"
