"""The terminal, Markdown and HTML say the same, and users' text stays text in each."""

from html.parser import HTMLParser

from markdown_it import MarkdownIt

from demoflow.artifacts.tracking.text import short_score
from demoflow.flows.terminal.description import as_html, as_markdown, print_description
from demoflow.flows.terminal.run_description import describe_run

NAME = "<i>[x](y)</i>|`*a*`&amp;[red]"


class Rendered(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.words = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.words += data.split()


def stage(name, kind="student", reasons=(), **more):
    facts = {"name": name, "kind": kind, "key": name, "seed": 0, "algo": None, "model_uri": None}
    return facts | {"cached": not reasons, "reasons": list(reasons), "seconds": 1.0} | more


def score(policy, tasks):
    figures = {"mean_score": 0.5, "mean_return": 9, "score_interval": None, "success_rate": None}
    about = {"policy": policy, "seed": 0, "protocol": "default", "model_uri": None}
    return figures | about | {"score_name": "success", "tasks": tasks}


def test_the_three_renderers_give_the_same_words(capsys):
    demos = [stage(f"demos/{task}", "demos", task=task) for task in "abc"]
    decision = {"candidate": "models:/m/2", "previous": "models:/m/1", "reason": NAME, "test": None}
    result = {
        "stages": [*demos, stage(NAME, reasons=[f"lr: 1 → {NAME}"])],
        "scores": [score("random", {"a": 0.0, NAME: 0.1}), score(NAME, {"a": 0.9, NAME: 0.2})],
        "overrides": [f"name={NAME}"],
        "promotions": [decision | {"promoted": False, "challenger": False}],
    }
    description = describe_run(result)
    print_description(description)
    words = [word for word in capsys.readouterr().out.split() if word.strip("─")]
    markdown = MarkdownIt("commonmark").enable("table").render(as_markdown(description.blocks))
    for page in map(Rendered, (markdown, as_html(description.blocks))):
        assert page.words == words and not page.tags & {"i", "a", "em", "code"}

    text = " ".join(words)
    assert f"task {NAME} random {NAME} 0.20 0.10 a 0.90 0.00" in text
    assert f"Stages: 1 ran, 3 cached Overrides: name={NAME} Cached: demos/… (3 tasks)" in text
    assert description.headline == (
        f"{NAME}: success 0.50. models:/m/2 is not promoted over models:/m/1, which stays the "
        "champion."
    )
    linked = as_markdown(description.blocks, {"models:/m/1": "#champion"}.get)
    assert "[models:/m/1](#champion)" in linked


def test_students_models_are_offered_by_their_means_and_then_by_seed():
    figures = {("expert", 0): 9, ("bc", 0): 8, ("bc", 1): 1, ("dt", 0): 5, ("dt", 1): 6}
    scores = [
        score(policy, {}) | {"seed": seed, "mean_score": mean, "model_uri": f"{policy}/{seed}"}
        for (policy, seed), mean in figures.items()
    ]
    description = describe_run({"stages": [], "scores": scores})
    assert list(description.models) == ["dt/1", "dt/0", "bc/0", "bc/1"]
    assert description.models[description.best] == "dt (seed 1), success 6.00"


def test_an_estimate_is_never_shown_bare():
    estimate = {"policy": "iql", "seed": 0, "stage": "estimate:iql", "dataset": "logs"}
    estimate |= {"value": 5, "low": None, "horizon": 30, "straying": 0.85, "model_uri": None}
    stages = [stage("iql"), stage("estimate:iql", "estimate")]
    description = describe_run({"stages": stages, "scores": [], "estimates": [estimate]})
    assert "too many OOD steps" in description.headline
    assert short_score({"estimated_return": 5, "straying": 0.85}) == "OOD ≈5.00"  # in MLflow
    for words in ("85%", "cannot tell", "too many OOD steps", "no unobserved confounding"):
        assert words in as_markdown(description.blocks)
