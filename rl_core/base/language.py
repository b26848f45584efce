"""What a policy is told in words. Imports no torch.

Each sentence becomes a fixed count of numbers, its codes, which are the last columns of a packed
row. So windows, replays and learners carry an instruction with no code of their own.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from .embeddings import Embeddings
from .errors import InputError, suggest
from .policy import Tasks
from .spaces import Tree, TreePath, leaf_at, tree_length
from .vocabulary import Vocabulary
from .words import words_of

Source: TypeAlias = TreePath | None  # a Text part of the observation, or TASK
Tokenizer: TypeAlias = Vocabulary | Embeddings
TASK = None
MAX_CHARACTERS = 10_000


@dataclass(frozen=True, eq=False)
class Language:
    tasks: tuple[str, ...] = ()  # the sentences of the episodes that it trained on
    inputs: Mapping[Source, Tokenizer] = field(default_factory=dict)  # in their columns' order

    @property
    def size(self) -> int:
        return sum(tokenizer.size for tokenizer in self.inputs.values())

    @property
    def needs_tasks(self) -> bool:
        return TASK in self.inputs and len(self.tasks) > 1

    def encode(self, observations: Tree, tasks: Tasks) -> dict[Source, np.ndarray]:
        """Codes [B, size] for each input. A sentence that it cannot know is refused."""
        if tasks is None and not self.inputs:
            return {}
        rows, codes = tree_length(observations), {}
        if tasks is None and self.needs_tasks:
            raise InputError(
                f"This policy does several tasks, and was not told which. Give a sentence such "
                f"as '{self.tasks[0]}': with --instruction, or as act(observations, tasks=[…])."
            )
        told = self.tasks[:1] * rows if tasks is None else _strings("tasks", tasks, rows)
        self.check_tasks(told)
        for source, tokenizer in self.inputs.items():
            sentences = told if source is None else _text_part(observations, source, tokenizer)
            codes[source] = tokenizer.encode(sentences)
            if tasks is not None and TASK not in self.inputs:
                self._require_agreement(told, sentences)
        return codes

    def check_tasks(self, sentences: Sequence[str]) -> None:
        """A policy that reads no task still does only those that it trained on."""
        if TASK in self.inputs:
            require_known(self.inputs[TASK], sentences)
        elif self.tasks and not self.inputs:
            known = set(map(words_of, self.tasks))
            for sentence in dict.fromkeys(sentences):
                if words_of(sentence) not in known:
                    raise _refusal(sentence, "it did not train on that task", self.tasks)

    def _require_agreement(self, tasks: Sequence[str], observed: Sequence[str]) -> None:
        """A task that it does not read must not seem to be obeyed."""
        for task, text in set(zip(tasks, observed, strict=True)):
            if words_of(task) != words_of(text) and words_of(task) not in map(words_of, self.tasks):
                raise InputError(
                    f"This policy reads its instruction from the observation, which says "
                    f"'{text[:200]}'. Put '{task[:200]}' there, and not in tasks."
                )

    def __deepcopy__(self, memo: object) -> "Language":
        return self  # a target network shares its policy's


def with_language(space: Space, language: Language) -> Space:
    """An equal space that carries it. Every network is built from an observation space, users' own
    too, so none need take or pass on a setting.
    """
    carrier: Any = copy.copy(space)
    carrier.demoflow_language = language
    return carrier


def language_of(space: Space) -> Language:
    return getattr(space, "demoflow_language", None) or Language()


def _text_part(observations: Tree, path: TreePath, tokenizer: Tokenizer) -> list[str]:
    name = "observations" + "".join(f"[{key!r}]" for key in path)
    try:
        values = leaf_at(observations, path)
    except (LookupError, TypeError):
        raise InputError(f"{name} is missing. It is the instruction, as strings.") from None
    if isinstance(values, str):
        raise InputError(f"{name} should be a list of strings, one for each row.")
    sentences = _strings(name, values, tree_length(observations))
    require_known(tokenizer, sentences, "Record more demos, so that they cover such instructions.")
    return sentences


def _strings(name: str, values: Any, rows: int) -> list[str]:
    if isinstance(values, str):
        values = [values] * rows
    sentences = np.atleast_1d(np.array(values, object)).tolist()
    for row, sentence in enumerate(sentences):
        if not isinstance(sentence, str):
            raise InputError(f"{name}: row {row} should be a sentence, not {sentence!r:.50}.")
        if len(sentence) > MAX_CHARACTERS:
            raise InputError(f"{name}: row {row} has over {MAX_CHARACTERS:,} characters.")
    if len(sentences) != rows:
        raise InputError(f"{name} has {len(sentences)} sentences, for {rows} observations.")
    return sentences


def require_known(tokenizer: Tokenizer, sentences: Sequence[str], advice: str = "") -> None:
    for sentence in dict.fromkeys(sentences):
        if problem := tokenizer.problem(sentence):
            raise _refusal(sentence, problem, tokenizer.sentences, advice)


def _refusal(sentence: str, problem: str, known: Sequence[str], advice: str = "") -> InputError:
    sentence = sentence[:200]
    # An import joins the sentences of an episode whose task changes.
    if joined := [each for each in known if "; " in each and sentence in each.split("; ")]:
        advice = (
            f"It knows only the whole of '{joined[0]}'. To choose the task at each step, import "
            "the demos with task_index among the observation keys."
        )
    advice = advice or suggest(sentence, known) or f"It knows such sentences as '{known[0]}'."
    return InputError(f"The policy cannot know what '{sentence}' asks, as {problem}. {advice}")
