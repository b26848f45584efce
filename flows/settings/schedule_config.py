"""The `[schedule]` table."""

import zoneinfo
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from ...rl_core.base.config import Config, Number
from ...rl_core.base.errors import suggest
from ...tasks.prefect_adapter import is_cron


class ScheduleConfig(Config):
    cron: str | None = None
    """When `demoflow up` runs the experiment: minute, hour, day, month and weekday."""
    timezone: str = "UTC"
    """The zone that `cron` is read in, such as `Europe/Paris`."""
    interval: Annotated[Number, Field(ge=1, le=10**9)] | None = None
    """Seconds between runs, in place of `cron`."""

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str | None) -> str | None:
        if cron is None:
            return None
        cron = " ".join(cron.lower().split())
        hint = "It is minute, hour, day, month and weekday, such as '0 3 * * *' for 03:00 daily"
        # Prefect would read a sixth field as seconds, which other tools put first.
        if len(cron) > 200 or (len(cron.split()) != 5 and not cron.startswith("@")):
            raise ValueError(f"{cron[:200]!r} should have five fields. {hint}")
        if not is_cron(cron):
            raise ValueError(f"{cron!r} is not a valid cron line. {hint}")
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
        if (zone := zones.get(name.strip().lower().replace(" ", "_"))) is None:
            hint = suggest(name[:100], zones.values()) or "It is a name such as Europe/Paris"
            raise ValueError(f"unknown time zone {name[:100]!r}. {hint}")
        return zone

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give either cron, or interval in seconds")
        return self

    def __str__(self) -> str:
        return f"at {self.cron} {self.timezone}" if self.cron else f"every {self.interval:g} s"
