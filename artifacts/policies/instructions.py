"""A policy's language in its folder. See docs/formats.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import load, save

from ...rl_core.base.embeddings import Embeddings
from ...rl_core.base.language import TASK, Language
from ...rl_core.base.vocabulary import Vocabulary

MODEL = "text_encoder"  # the folder of a sentence model's files
EMBEDDINGS = "embeddings.safetensors"  # of the demos' sentences, by each input's number


def write_language(language: Language, folder: Path) -> dict[str, Any]:
    """Gives its entry of `policy.json`, which is empty if it trained on no sentence."""
    tokenizers = enumerate(language.inputs.values())
    embedded = {str(i): each for i, each in tokenizers if isinstance(each, Embeddings)}
    if embedded:
        next(iter(embedded.values())).model.copy_to(folder / MODEL)  # they share one
        (folder / EMBEDDINGS).write_bytes(save({i: each.vectors for i, each in embedded.items()}))
    inputs = [
        {"part": None if source is None else list(source), **tokenizer.to_json()}
        for source, tokenizer in language.inputs.items()
    ]
    return {"tasks": list(language.tasks), "inputs": inputs} if language.tasks or inputs else {}


def read_language(data: Mapping[str, Any], folder: Path) -> Language:
    inputs = {}
    for number, each in enumerate(data["inputs"]):
        source = TASK if each["part"] is None else tuple(each["part"])
        if "model" in each:
            vectors = load((folder / EMBEDDINGS).read_bytes())[str(number)]
            inputs[source] = Embeddings.from_json(each, (folder / MODEL).resolve(), vectors)
        else:
            inputs[source] = Vocabulary.from_json(each)
    return Language(tuple(data["tasks"]), inputs)
