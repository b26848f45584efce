"""Draw an experiment's graph as text: each stage under its latest input."""

from collections.abc import Iterator, Sequence

from ...tasks.stage import Stage


def draw(stages: Sequence[Stage]) -> str:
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
    return "\n".join(f"{text:<{width}}  {_inputs(stage)}".rstrip() for text, stage in rows)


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
