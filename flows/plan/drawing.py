"""Draw an experiment's graph as text: each stage under its latest input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...tasks.stage import Stage, is_task_role, without_task


def draw(stages: Sequence[Stage]) -> str:
    stages, tasks = _one_for_all_tasks(stages)
    order = [stage.name for stage in stages]
    children: dict[str | None, list[Stage]] = {name: [] for name in (None, *order)}
    for stage in stages:
        children[max(stage.inputs.values(), key=order.index, default=None)].append(stage)

    def branches(parent: str, indent: str) -> Iterator[tuple[str, Stage]]:
        for stage in children[parent]:
            arrow, below = ("└─▶ ", "    ") if stage is children[parent][-1] else ("├─▶ ", "│   ")
            yield indent + arrow + stage.name, stage
            yield from branches(stage.name, indent + below)

    rows = [row for root in children[None] for row in [(root.name, root), *branches(root.name, "")]]
    width = max(len(text) for text, _ in rows)
    lines = [f"{text:<{width}}  {_inputs(stage)}".rstrip() for text, stage in rows]
    return "\n".join([*lines, "", f"* is each of: {', '.join(tasks)}"] if tasks else lines)


def _one_for_all_tasks(stages: Sequence[Stage]) -> tuple[list[Stage], list[str]]:
    """With `demos/*` in place of each task's; and the tasks' names."""

    def starred(name: str) -> str:
        return f"{without_task(name)}/*" if "/" in name else name

    drawn = {}
    for stage in stages:
        inputs = {role: starred(name) for role, name in stage.inputs.items()}
        if stage.kind == "evaluation" and any(map(is_task_role, inputs)):
            inputs.pop("policy", None)  # the arrow from each task's tells all
        drawn[starred(stage.name)] = replace(stage, name=starred(stage.name), inputs=inputs)
    return list(drawn.values()), list(dict.fromkeys(s.task for s in stages if s.task))


def _inputs(stage: Stage) -> str:
    """All of them, where the arrow does not tell all."""
    names = {
        f"{name} {stage.shares[role]:.0%}" if role in stage.shares else name: None
        for role, name in stage.inputs.items()
        if role != "init"
    }
    if stage.kind == "student" and (init := stage.inputs.get("init", stage.details.get("source"))):
        names[f"init {init}"] = None
    return f"from {', '.join(names)}" if len(names) > 1 else ""
