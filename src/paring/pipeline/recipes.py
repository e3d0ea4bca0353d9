"""Reading the recipe of an earlier run, and writing this run's."""

from dataclasses import replace
from pathlib import Path

from paring.errors import InputError
from paring.options import CompressOptions, Options
from paring.serve.manifest import MANIFEST_FILE, read_manifest
from paring.serve.recipe import Recipe
from paring.train.schedule import Schedule


def recipe_to_repeat(options: Options) -> Recipe | None:
    """Its schedule is left out unless this run has the same aims, and as much time."""
    if not isinstance(options, CompressOptions) or options.recipe is None:
        return None
    path = Path(options.recipe)
    recipe = read_manifest(path.parent if path.name == MANIFEST_FILE else path).recipe
    if recipe is None:
        raise InputError(f"{path} holds no recipe. Give a folder in which paring compress made a smaller model.")
    if options.portable and recipe.precision and recipe.precision.group:
        raise InputError(f"The recipe in {path} has weights in groups, which --portable can't write. Leave one out.")
    if recipe.aims == _aims(options) and recipe.seconds <= options.seconds:
        return recipe
    return replace(recipe, schedule={})


def with_schedule(recipe: Recipe, schedule: Schedule, options: Options) -> Recipe:
    return replace(recipe, schedule=dict(schedule.values), aims=_aims(options), seconds=options.seconds)


def _aims(options: Options) -> dict[str, float]:
    """The options that decide which passes run."""
    flags = {name: 1.0 for name in ("no_cascade", "portable") if getattr(options, name, False)}
    return options.limits | flags
