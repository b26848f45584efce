"""What a student's datasets and its init settle between them, and what is refused."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..base.architecture import Architecture, inherit_architecture
from ..base.errors import InputError
from ..base.schema import Schema, name_key
from ..base.student_config import StudentConfig
from .init import Init
from .mixture import Demos, is_reordered, merged_schema, schema_with_init
from .steps import Steps


def resolve(
    datasets: Sequence[Demos], config: StudentConfig, init: Init | None
) -> tuple[Schema, StudentConfig]:
    """The policy's schema, and the config with all that follows from that and from the init."""
    for demos in datasets:
        rewards = [] if demos.table.rewards is None else ["rewards"]
        config.require_columns([*demos.table.extras, *rewards], demos.table.endings, demos.owner)
    if init is None:
        schema = merged_schema(datasets)
        return schema, config.for_schema(schema, is_reordered(datasets, schema))
    schema = schema_with_init(datasets, init.policy.schema, init.in_env)
    config = config.with_values(init=config.init or "init").for_schema(schema)
    return schema, inherit_architecture(config, Architecture(init.kind, init.settings))


def require_observed_task(data: Steps) -> None:
    """Some observed numbers must stay the same within each task, and tell the tasks apart."""
    episodes = defaultdict(list)
    for episode, task in enumerate(data.table.tasks or ()):
        if task:
            episodes[name_key(task)].append(episode)
    if len(episodes) < 2:
        return
    offsets = data.table.step_offsets
    seen = [data.vectors(np.r_[offsets[:-1][e], offsets[1:][e] - 1]) for e in episodes.values()]
    steady = np.all([(rows == rows[0]).all(0) for rows in seen], axis=0)
    if len({rows[0, steady].tobytes() for rows in seen}) < len(seen):
        first, second, *_ = episodes
        raise InputError(
            f"The demos hold {len(episodes)} tasks, such as '{first}' and '{second}', and no part "
            "of the observation tells which one to do. Import them with `task_index` among the "
            "observations; or if they are one task, name it with the import option `task`."
        )
