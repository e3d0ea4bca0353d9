import math
import subprocess
import sys
from collections import Counter

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

import paring
from paring.tuning.api import Interrupted
from paring.tuning.proposal import importances
from paring.tuning.space import Axis


def bowl(trial):
    x, y = trial.suggest_float("x", -1, 1), trial.suggest_float("y", 1e-4, 1, log=True)
    return 1 + (x - 0.3) ** 2 + (math.log10(y) + 3) ** 2 / 4


def settings(result):
    return [tuple(trial.params.items()) for trial in result.study.trials]


@given(
    st.sampled_from(
        [
            FloatDistribution(-3, 5),
            FloatDistribution(1e-7, 0.1, log=True),
            FloatDistribution(0.1, 0.9, step=0.1),
            FloatDistribution(0.01, 0.01, log=True),
            FloatDistribution(2.5, 2.5),
            IntDistribution(1, 4096, log=True),
            IntDistribution(-6, 12, step=3),
            CategoricalDistribution([None, "a", True, 0.5]),
        ]
    ),
    st.floats(0, 1),
)
def test_any_coordinate_is_a_value_that_optuna_accepts_and_back(distribution, coordinate):
    axis = Axis.of(distribution)
    value = axis.value(coordinate)
    optuna.trial.create_trial(params={"p": value}, distributions={"p": distribution}, value=0)
    assert axis.coordinate(value) == pytest.approx(float(axis.snap(np.array(coordinate))))


def test_it_finds_the_optimum_stops_early_and_explains_each_decision():
    result = paring.tune(bowl, max_trials=200, direction="minimize", seed=0)
    assert isinstance(result.study, optuna.Study)
    assert result.best_value == result.study.best_value < 1.003
    assert result.best_params == result.study.best_params
    assert result.trials_saved == 200 - len(result.study.trials) > 100
    assert [decision.stop for decision in result.decisions] == [False] * (len(result.study.trials) - 1) + [True]
    assert "less than" in result.reason


def test_batches_are_skipped_for_better_ones_and_some_are_audited():
    trials = paring.tune(bowl, 62, min_gain=0).study.trials[8:]
    proposals = [(trial.system_attrs["paring"]["proposal"], trial.value) for trial in trials]
    audits, chosen = ([value for it, value in proposals if it["is_audit"] == wanted] for wanted in (True, False))
    assert all(it["skipped"] >= 3 for it, _ in proposals)
    assert len(audits) == 4
    assert np.median(chosen) < np.median(audits)


def test_an_objective_that_is_flat_up_close_is_not_asked_the_same_over_and_over():
    def terraces(trial):
        x, y = (round(trial.suggest_float(name, 0, 12)) for name in "xy")
        return (x - 4.13) ** 2 + (y - 7.29) ** 2

    result = paring.tune(terraces, 60, min_gain=0)
    assert result.best_value == pytest.approx(0.13**2 + 0.29**2)
    assert len({trial.value for trial in result.study.trials}) >= 30


def test_importance_follows_each_parameters_effect():
    def uneven(trial):
        return sum(weight * trial.suggest_float(name, -1, 1) ** 2 for name, weight in {"a": 0, "b": 9, "c": 3}.items())

    results = paring.tune(uneven, 50, min_gain=0).results
    shares = importances(results.space, results.points, results.ranks())
    assert list(shares) == ["b", "c", "a"]
    assert shares["a"] < 0.03
    assert sum(shares.values()) == pytest.approx(1)


def test_a_constant_objective_stops_early_and_says_why():
    result = paring.tune(lambda trial: 0 * bowl(trial), 500)
    assert len(result.study.trials) <= 60
    assert result.decisions[-1].cause == "no gain ahead"


def test_the_scale_of_the_objective_changes_nothing():
    small, large = (paring.tune(lambda trial, by=factor: by * bowl(trial)) for factor in (1e-6, 1e6))
    assert settings(small) == settings(large)
    assert small.trials_saved > 0


def test_an_objective_that_always_raises_shows_its_error_and_can_be_mended(tmp_path):
    calls = []

    def broken(trial):
        calls.append(bowl(trial))
        raise KeyError("colour")

    with pytest.raises(paring.InputError, match="KeyError: 'colour'") as caught:
        paring.tune(broken, output=tmp_path)
    assert len(calls) == 8
    assert "in broken" in caught.value.__notes__[0]
    assert len(paring.tune(bowl, 12, output=tmp_path).study.get_trials(states=[TrialState.COMPLETE])) == 12


@pytest.mark.parametrize("failure", ["nan", "-inf", "memory"])
def test_the_search_keeps_out_of_a_failing_region_and_finds_its_edge(failure):
    def cliff(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", -1, 1)
        if x > 0.5 and failure == "memory":
            raise MemoryError
        return float(failure) if x > 0.5 else 1 - x + y**2

    result = paring.tune(cliff, 70, min_gain=0)
    assert result.best_value == result.study.best_value < 0.52
    assert sum(trial.params["x"] > 0.6 for trial in result.study.trials[20:]) <= 8


@pytest.mark.parametrize("place", ["folder", "sqlite"])
def test_a_resumed_study_repeats_nothing_and_counts_earlier_trials(tmp_path, place):
    where = {"output": tmp_path} if place == "folder" else {"storage": f"sqlite:///{tmp_path}/study.db"}
    first = settings(paring.tune(bowl, 6, seed=3, **where))
    second = settings(paring.tune(bowl, 15, seed=3, **where))
    assert second[:6] == first
    assert len(set(second)) == len(second) == 15
    assert settings(paring.tune(bowl, 15, seed=3, **where)) == second
    with pytest.raises(paring.InputError, match="another direction"):
        paring.tune(bowl, 20, direction="maximize", **where)


def test_half_a_line_at_the_end_of_the_study_loses_no_trial(tmp_path):
    before = settings(paring.tune(bowl, 5, output=tmp_path))
    with (tmp_path / "study.jsonl").open("ab") as file:
        file.write(b'{"op_code":4,"wor')
    assert settings(paring.tune(bowl, 7, output=tmp_path))[:5] == before


def six(trial):
    return trial.suggest_int("n", 1, 3) + len(trial.suggest_categorical("c", ["a", "bb"]))


def branching(trial):
    if trial.suggest_categorical("kind", ["flat", "deep"]) == "flat":
        return 9 + trial.suggest_int("size", 1, 3)
    return sum(trial.suggest_categorical(f"width{n}", [1, 2, 4]) for n in range(trial.suggest_int("layers", 1, 2)))


@pytest.mark.parametrize(("objective", "count", "workers"), [(six, 6, 1), (six, 6, 3), (branching, 15, 1)])
def test_a_small_space_runs_each_setting_once(objective, count, workers):
    result = paring.tune(objective, 50, workers=workers)
    assert sorted(Counter(settings(result)).values()) == [1] * count
    assert result.decisions[-1].cause == "exhausted"


def test_conditional_parameters_are_tuned_within_the_better_branch():
    def objective(trial):
        if trial.suggest_categorical("model", ["a", "b", "c"]) != "b":
            return 2 + trial.suggest_float("other", 0, 1)
        return bowl(trial)

    assert paring.tune(objective, 60, min_gain=0).best_value < 1.01


def tradeoff(trial):
    size = trial.suggest_float("size", 0, 10)
    return {"accuracy": size / 10 - trial.suggest_float("x", -1, 1) ** 2, "latency": size}


def test_one_metric_is_tuned_under_a_limit_on_another():
    result = paring.tune(tradeoff, 60, metric="accuracy", direction="maximize", limits=["latency<=4"], min_gain=0)
    assert 0.37 < result.best_value == result.study.best_value <= 0.4
    assert result.best_metrics["latency"] <= 4


def test_it_stops_at_the_first_trial_that_meets_all_targets():
    result = paring.tune(tradeoff, metric="accuracy", direction="maximize", targets=["accuracy>=0.8", "latency<=11"])
    assert [trial.value >= 0.8 for trial in result.study.trials].index(True) == len(result.study.trials) - 1


def test_an_impossible_limit_gives_no_best():
    result = paring.tune(tradeoff, 12, metric="latency", limits="accuracy>=2")
    with pytest.raises(paring.InputError, match="within the limits"):
        result.best_params  # noqa: B018


def test_gains_for_each_second_lead_to_cheaper_trials():
    def timed(trial):
        return {"score": bowl(trial), "seconds": trial.suggest_float("effort", 1, 1000, log=True)}

    plain, thrifty = (paring.tune(timed, 35, min_gain=0, per_second=it).study.trials[8:] for it in (False, True))
    assert sum(it.params["effort"] for it in thrifty) < sum(it.params["effort"] for it in plain) / 2


def test_trials_prune_keep_attributes_and_take_enqueued_values():
    def objective(trial):
        value = bowl(trial)
        trial.set_user_attr("twice", 2 * trial.number)
        trial.report(value, 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return value

    storage = optuna.storages.InMemoryStorage()
    optuna.create_study(storage=storage, study_name="mine").enqueue_trial({"x": 0.25, "y": 0.5})
    trials = paring.tune(objective, 20, storage=storage, study_name="mine").study.trials
    assert trials[0].params == {"x": 0.25, "y": 0.5}
    assert [trial.user_attrs["twice"] for trial in trials] == list(range(0, 40, 2))
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}


def test_ctrl_c_keeps_the_trials_of_a_study_in_memory():
    def objective(trial):
        if trial.number == 4:
            raise KeyboardInterrupt
        return bowl(trial)

    with pytest.raises(Interrupted) as caught:
        paring.tune(objective)
    states = [trial.state for trial in caught.value.result.study.trials]
    assert states == [TrialState.COMPLETE] * 4 + [TrialState.WAITING]


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda trial: None, {}, "must return a number"),
        (tradeoff, {}, "only accuracy, latency"),
        (tradeoff, {"metric": "accuracy"}, "Give --direction"),
        (lambda trial: {"val_acc": 0.5}, {}, "Give --direction"),
        (bowl, {"limits": ["latency<5"]}, "as in latency<=5"),
        (bowl, {"direction": "up"}, "minimize or maximize"),
        (bowl, {"max_trials": 0}, "at least 1"),
        (bowl, {"timeout": "5"}, "needs a unit"),
        (bowl, {"storage": "nonsense"}, "can't be opened"),
    ],
)
def test_bad_input_names_its_cause(objective, options, message):
    with pytest.raises(paring.InputError, match=message):
        paring.tune(objective, **options)


def test_tuning_prints_nothing_and_imports_no_torch():
    script = (
        "import paring, sys; paring.tune(lambda t: t.suggest_float('x', 0, 1), 25); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
