"""`[datasets.NAME] from = …`."""

from arm_demos import arm_episode, write
from projects import computed, stage

from demoflow.artifacts import open_dataset

EXPERIMENT = """
[demos]
source = "first"

[datasets.more]
source = "second"

[datasets.clean]
from = ["more", "demos"]
drop = [0, "3-4"]
successful = true

[students.bc]
datasets = ["clean"]
updates = 2
"""


def test_a_curated_stage_is_the_commands_edit_and_is_cached(project):
    for name, seeds in (("first", range(4)), ("second", range(4, 6))):
        write(project.folder / name, [arm_episode(seed, success=seed != 3) for seed in seeds])
    project.write("a.toml", EXPERIMENT)
    outcome = project.call("run", "a.toml", "--json")
    assert outcome.status == 0, outcome.stderr
    flags = "--drop", "0,3-4", "--successful", "--json"
    edited = project.call("data", "edit", "second", "first", "edited", *flags).json
    assert edited["episodes"] == 2
    assert stage(outcome.json, "clean")["digest"] == edited["digest"]
    assert {edge["name"] for edge in stage(outcome.json, "clean")["made_from"]} == {"more", "demos"}
    assert not computed(project.run(experiment="a.toml"))

    # The ids that it offers drop the same episodes, and are refused once the source lacks them.
    pinned = " ".join(outcome.stderr.split()).partition("To pin these: ")[2].partition("]")[0] + "]"
    assert open_dataset(project.folder / "second")[0].id in pinned
    project.write("a.toml", EXPERIMENT.replace('drop = [0, "3-4"]', pinned))
    assert stage(project.run(experiment="a.toml"), "bc")["cached"]
    write(project.folder / "third", [arm_episode(9, success=True)])
    outcome = project.call("run", "a.toml", "--set", "datasets.more.source=third")
    assert outcome.status and "no episode has the id" in outcome.stderr
