"""`paring tune`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from paring.cli.arguments import NOT_MET, Json, Output, option
from paring.tuning.settings import MAX_TRIALS, MIN_GAIN


def tune(
    command: Annotated[list[str], typer.Argument(help="The program, after --. A {name} in it takes that value.")],
    space: Annotated[Path, option("The parameters and their ranges, in TOML.")],
    output: Output = Path("paring-study"),
    metric: Annotated[str, option("What the program prints as name=number; or seconds.")] = "score",
    direction: Annotated[str | None, option("minimize, the default, or maximize.")] = None,
    limit: Annotated[list[str] | None, option("What a trial must keep to, such as 'latency<=5'.")] = None,
    target: Annotated[list[str] | None, option("Stop once a trial meets all, such as 'accuracy>=0.9'.")] = None,
    max_trials: Annotated[int, option("The budget, earlier runs included.")] = MAX_TRIALS,
    min_gain: Annotated[float, option("The share of the score that the budget is worth; 0 runs all.")] = MIN_GAIN,
    per_second: Annotated[bool, option("Prefer the trials that gain most for their time.", "--per-second")] = False,
    workers: Annotated[int | None, option("Trials at once; by default 1, or a Ray cluster's cores.")] = None,
    timeout: Annotated[str | None, option("The time for one trial, such as 90s or 2h.")] = None,
    ray: Annotated[str | None, option("The address of a Ray cluster to run trials on.")] = None,
    ray_gpus: Annotated[float, option("The GPUs for each worker on Ray.")] = 0,
    seed: Annotated[int, option("Seeds the search.")] = 0,
    as_json: Json = False,
) -> None:
    """Tune any program, until more trials are unlikely to be worth running."""
    from paring.cli.display import counter, show_tuning
    from paring.tuning import api
    from paring.tuning.command import Command
    from paring.tuning.goal import Goal
    from paring.tuning.space_file import read_space

    goal = Goal.of(metric, direction, limit or (), target or ())
    objective = Command(command, read_space(space), goal.needed, Path.cwd())
    objective.check(runs_here=ray is None)
    try:
        # Ray prints its warnings on standard output, where the results go.
        with redirect_stdout(sys.stderr), counter(max_trials) as progress:
            result = api.tune(
                objective,
                max_trials,
                direction=direction,
                metric=metric,
                limits=limit or (),
                targets=target or (),
                min_gain=min_gain,
                per_second=per_second,
                workers=workers,
                timeout=timeout,
                ray=ray,
                ray_gpus=ray_gpus,
                output=output,
                seed=seed,
                progress=progress,
            )
    except api.Interrupted:
        typer.echo(f"paring: Interrupted. The same command goes on from {output}.", err=True)
        raise
    show_tuning(result, output, as_json)
    if not result.found:
        raise typer.Exit(NOT_MET)
