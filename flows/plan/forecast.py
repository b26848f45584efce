"""Say what a run would compute, and why."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...artifacts.store.files import hash_json, read_json, write_atomically
from ...artifacts.store.outputs import Identity, Output, Ref, Slot
from ...artifacts.store.pins import pinning
from ...artifacts.store.reads import CurrentInputs
from ...artifacts.store.workspace import Workspace, slug
from ...artifacts.tracking.text import flatten
from ...rl_core.base.errors import DamagedError
from ...rl_core.usercode.memo import memoized_lookups
from ...tasks.cache import Found, changed_reads, find_slot
from ...tasks.stage import Stage, digest_as, shown_name, without_task
from .graph import Graph

GONE, NOT_RUN = "its output is gone", "not run yet"


def _last_run_file(workspace: Workspace, experiment: str, seed: int, stage: str) -> Path:
    folder = f"{slug(experiment)[:50]}-{hash_json(experiment)[:8]}"
    name, _, task = stage.replace(":", ".").partition("/")
    name += f".{hash_json(task)[:16]}" if task else ""  # which may be any text
    return workspace.root / "experiments" / folder / str(seed) / f"{name}.json"


def remember(
    workspace: Workspace, experiment: str, seed: int, stage: Stage, output: Output
) -> None:
    """Note what this experiment last used for a stage, which a later miss is compared with."""
    note = {name: output.manifest[name] for name in ("kind", "key", "identity")}
    note |= {"experiment": experiment, "named": _named_inputs(stage)}
    file = _last_run_file(workspace, experiment, seed, stage.name)
    write_atomically(file, json.dumps(note).encode())


@contextmanager
def cached_outputs(graph: Graph) -> Iterator[list[tuple[int, Stage, Output]] | None]:
    """Each stage's seed and output, or None unless all are cached. `gc` spares them meanwhile."""
    experiment, workspace = graph.experiment, graph.experiment.workspace

    def find(pin: Callable[[str], None]) -> list[tuple[int, Stage, Output]] | None:
        hits, present = [], CurrentInputs(str(experiment.base), workspace.hashes)
        for seed in experiment.seeds:
            known: dict[str, Ref] = {}
            for stage in graph.seeded(seed):
                inputs = {role: known[name] for role, name in stage.inputs.items()}
                pin(stage.key(inputs))
                output = find_slot(workspace, stage, inputs, present).slot.usable()
                if output is None or output.manifest["failure"]:
                    return None
                known[stage.name] = output.ref
                hits.append((seed, stage, output))
        return hits

    if not (workspace.stages.is_dir() and os.access(workspace.root, os.W_OK)):
        yield None
        return
    with pinning(workspace) as pin:
        yield find(pin)


@memoized_lookups()
def plan(graph: Graph) -> dict[str, Any]:
    experiment, workspace = graph.experiment, graph.experiment.workspace
    entries, cautions, datasets = [], set[str](), dict[str, Path]()
    present = CurrentInputs(str(experiment.base), workspace.hashes)
    for seed in experiment.seeds:
        known: dict[str, Ref] = {}
        for stage in graph.seeded(seed):
            names = list(dict.fromkeys(stage.inputs.values()))
            inputs = {role: known[name] for role, name in stage.inputs.items() if name in known}
            missing = [name for name in names if name not in known]
            waiting = [f"waits for {name}" for name in _briefly(missing)]
            found = None if waiting else find_slot(workspace, stage, inputs, present)
            output, reasons = _look(found, stage, stage.name in graph.refreshed)
            if output is None and not reasons:
                last = _last_run_file(workspace, experiment.name, seed, stage.name)
                reasons = _changes(stage, inputs, last) + waiting or [GONE]
                if stage.kind == "expert" and (kept := _upgraded_expert(stage, last, workspace)):
                    cautions.add(
                        "The expert will be trained again, as demoflow or a library has changed. "
                        f'To keep it, replace [expert] by algo = "load" and source = "{kept}", or '
                        "its models:/ URI."
                    )
            if output is not None and not output.manifest["failure"]:
                known[stage.name] = output.ref
                cautions.update(output.cautions)
                if stage.kind == "demos" and not stage.task:
                    datasets[stage.name] = output.path
            entry = {"name": stage.name, "kind": stage.kind, "seed": seed, "cached": bool(output)}
            entry |= {name: stage.runtime[name] for name in ("device", "threads", "world_size")}
            entry |= {"inputs": names, "key": found and found.slot.key, "reasons": reasons}
            entries.append(entry | ({"task": stage.task} if stage.task else {}))
    if datasets:
        graph.check_datasets(datasets)
    warnings = {"warnings": sorted(cautions)} if cautions else {}
    return {"name": experiment.name, "stages": entries} | warnings


def with_tasks_as_one(plan: dict[str, Any]) -> dict[str, Any]:
    """For the terminal: where there are many tasks, those that fare alike share a row."""
    tasks = {entry["task"] for entry in plan["stages"] if "task" in entry}
    rows: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for entry in plan["stages"]:
        name, reasons = shown_name(entry["name"], len(tasks)), entry["reasons"]
        if name != entry["name"]:
            reasons = [reason.replace(f"/{entry['task']}", "/*") for reason in reasons]
        rows[name, entry["seed"], entry["device"], *reasons].append(entry)
    stages = [
        alike[0] | {"name": f"{name} ({len(alike)})", "reasons": reasons} if alike[1:] else alike[0]
        for (name, _, _, *reasons), alike in rows.items()
    ]
    return plan | {"stages": stages}


def reasons_to_run(
    workspace: Workspace, name: str, seed: int, stage: Stage, inputs: dict[str, Ref], refresh: bool
) -> list[str]:
    """What `plan` would say of a stage of the experiment `name`. Empty if it is cached."""
    output, reasons = _look(find_slot(workspace, stage, inputs), stage, refresh)
    if output or reasons:
        return reasons
    return _changes(stage, inputs, _last_run_file(workspace, name, seed, stage.name)) or [GONE]


def _briefly(names: Sequence[str]) -> list[str]:
    """Of stages. Those of many tasks are named as one, such as `demos/*`."""
    sizes = Counter(map(without_task, names))
    return list(dict.fromkeys(shown_name(name, sizes[without_task(name)]) for name in names))


def _look(found: Found | None, stage: Stage, refreshed: bool) -> tuple[Output | None, list[str]]:
    """Its output if that is cached, and the reasons that show in the cache itself."""
    if refreshed or found is None:
        return None, ["--refresh"] if refreshed else []
    slot = found.slot
    try:
        output = slot.verified()
    except DamagedError as error:
        return None, [str(error)]
    if output is not None:
        return output, [output.manifest["failure"]] if output.manifest["failure"] else []
    if slot.resumes and not changed_reads(slot, stage):
        return None, ["resumes from its checkpoint"]
    return None, list(dict.fromkeys(read.reason for read in found.changed))[:3]


def _upgraded_expert(stage: Stage, last_run: Path, workspace: Workspace) -> Path | None:
    """The expert that was last trained, if only an upgrade keeps it from being used."""
    try:
        made = Slot(workspace, "expert", read_json(last_run)["key"]).read()
    except (DamagedError, KeyError):
        return None
    before, now = made.manifest["identity"], stage.identity({})
    old, new = flatten(before["settings"]), flatten(now["settings"])  # a release may add settings
    same = before["seed"] == now["seed"] and all(new.get(k, v) == v for k, v in old.items())
    code = _differing(before["code"], now["code"])
    ours = all(name.startswith("demoflow.") for name in code)
    upgraded = ours and (code or before["libraries"] != now["libraries"])
    return made.path if same and upgraded and new["expert.algo"] != "load" else None


def _changes(stage: Stage, inputs: dict[str, Ref], last_run: Path) -> list[str]:
    try:
        note = read_json(last_run)
        before, now = note["identity"], stage.identity(inputs)
    except (DamagedError, KeyError):
        return [NOT_RUN]
    named = _named_inputs(stage)
    old, new = _settings(stage, before), _settings(stage, now)
    if _content(before) != _content(now):  # else its inputs were at most renamed
        old, new = old | flatten(note.get("named", named)), new | flatten(named)
    # A task that comes or goes is one reason, and not one for each of its settings.
    tasks = [_task_names(before), _task_names(now)]
    moved = {name: "added" if name in tasks[1] else "removed" for name in tasks[0] ^ tasks[1]}
    own = tuple(f"tasks.{name}." for name in moved)
    changed = [name for name in _differing(old, new) if not name.startswith(own)]
    # Another algorithm or init brings other settings, libraries and code with it.
    causes = [name for name in changed if name.endswith((".algo", ".init", ".init.digest"))]
    changed = causes or changed
    reasons = [f"{name}: {_show(old.get(name))} → {_show(new.get(name))}" for name in changed]
    reasons += [f"the task '{name}' was {what}" for name, what in sorted(moved.items())]

    code = _differing(before["code"], now["code"])
    files = {f"file {i}": Path(file).name for i, file in enumerate(stage.files)}
    reasons += [f"{files.get(n, 'a file')} changed" for n in code if n.startswith("file ")]
    code = [name for name in code if not name.startswith("file ") and ":" not in name]
    if code and not causes:
        more = f" and {len(code) - 3} more" if len(code) > 3 else ""
        reasons.append(f"code changed: {', '.join(code[:3])}{more}")

    used = before["inputs"].values()
    other = [stage.inputs[r] for r, ref in inputs.items() if digest_as(r, ref) not in used]
    other = [name for name in dict.fromkeys(other) if name.partition("/")[2] not in moved]
    return reasons + [f"{name} changed" for name in _briefly(other)]


def _task_names(identity: Identity) -> set[str]:
    settings = identity["settings"]
    return {name for key in ("tasks", "sentences", "task_names") for name in settings.get(key, ())}


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if json.dumps(old.get(name)) != json.dumps(new.get(name))]


def _content(identity: Identity) -> tuple[Any, ...]:
    return identity["inputs"], identity["settings"].get("shares")


def _settings(stage: Stage, identity: Identity) -> dict[str, Any]:
    """By the keys that they have in the file."""
    settings = dict(identity["settings"])
    settings.pop("task_names", None)
    for name, sentences in settings.pop("sentences", {}).items():
        settings[f"tasks.{name}.instruction"] = sentences
    for name, task in settings.pop("tasks", {}).items():
        settings[f"tasks.{name}"] = {"env": task["env"], "instruction": task["instructions"]}
    policy = stage.inputs.get("policy") or stage.inputs.get("expert")
    places = {
        stage.kind: stage.table,
        "edits": stage.table,
        "instructions": f"tasks.{stage.task}.instruction",
        "options": f"{stage.table}.options",
        "init": f"{stage.table}.init",
        "acting": f"students.{policy}",
        "score": "evaluation.score",
    }
    named = {places.get(k, k): v for k, v in settings.items() if k != "shares"}
    return flatten(
        {**named, **identity["runtime"], **identity["libraries"], "seed": identity["seed"]}
    )


def _named_inputs(stage: Stage) -> dict[str, Any]:
    """The settings that name its inputs, which are not in its identity."""
    datasets = [stage.inputs[role] for role in stage.dataset_roles]
    shares = {stage.inputs[role]: share for role, share in stage.shares.items()}
    sources = [name for role, name in stage.inputs.items() if role.startswith("from.")]
    policy = stage.inputs.get("expert")
    settings = {
        "demos": {"from": sources} if sources else {"policy": policy and without_task(policy)},
        "student": {"datasets": shares or datasets, "init": stage.inputs.get("init")},
        "estimate": {"dataset": stage.inputs.get("demos")},
    }
    return {f"{stage.table}.{key}": value for key, value in settings.get(stage.kind, {}).items()}


def _show(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
