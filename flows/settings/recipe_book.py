"""The experiment files that ship with the package."""

from pathlib import Path


def recipe_files() -> dict[str, Path]:
    files = (Path(__file__).parents[1] / "recipes").glob("*.toml")
    return {file.stem: file for file in sorted(files, key=lambda file: file.stem)}


def summary(recipe: Path) -> str:
    """The comment on its first line."""
    return recipe.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
