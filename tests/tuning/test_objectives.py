from functools import partial

import optuna
import pytest

import paring


def bowl(trial, name="x", high=1.0):
    return trial.suggest_float(name, -1, high) ** 2


@pytest.mark.parametrize(
    "name", ["iou", "dice", "ndcg@10", "mrr", "valAccuracy", "neg_log_loss", "rows/ms", "survival_time", "1-error"]
)
def test_a_name_that_is_not_plainly_a_loss_needs_a_direction(name):
    for options in ({"metric": name}, {}):
        with pytest.raises(paring.InputError, match="Give --direction"):
            paring.tune(lambda trial: {name: bowl(trial)}, 2, **options)


@pytest.mark.parametrize("name", ["loss", "valLoss", "loss/val", "dice_loss", "RMSE", "p95_latency_ms", "error_rate"])
def test_a_loss_is_minimised_without_being_told(name):
    result = paring.tune(lambda trial: {name: bowl(trial)}, 2, metric=name)
    assert result.best_value == min(trial.value for trial in result.study.trials)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (partial(bowl, name="y"), "asks for y"),
        (partial(bowl, high=5.0), "gives x another range"),
        (lambda trial: bowl(trial) + trial.suggest_int("depth", 1, 3), "asks for depth"),
        (lambda trial: 1.0, "doesn't ask for x"),
    ],
)
@pytest.mark.parametrize("budget", [2, 4])
def test_another_objective_on_an_old_folder_is_refused(tmp_path, other, difference, budget):
    paring.tune(bowl, 2, output=tmp_path)
    with pytest.raises(paring.InputError, match=f"another objective: this one {difference}"):
        paring.tune(other, budget, output=tmp_path)
    assert len(paring.tune(bowl, 2, output=tmp_path).study.trials) == 2


def test_a_command_is_refused_on_a_functions_study(tmp_path, command):
    paring.tune(bowl, 2, output=tmp_path / "study")
    (tmp_path / "space.toml").write_text("y = [1, 2]")
    status, _, error = command("tune", "--space", tmp_path / "space.toml", "-o", tmp_path / "study", "--", "echo", "1")
    assert (status, "a Python function" in error) == (2, True)


def test_only_an_edited_objective_repeats_a_trial_and_only_once(tmp_path):
    calls = []

    def counted(trial):
        calls.append(trial.number)
        return bowl(trial) + trial.suggest_categorical("shift", (0, 1))

    def edited(trial):
        return counted(trial) + 0

    for objective, budget, expected in [(counted, 2, 2), (counted, 3, 3), (edited, 4, 5), (edited, 5, 6)]:
        assert len(paring.tune(objective, budget, output=tmp_path).study.trials) == budget
        assert len(calls) == expected


@pytest.mark.parametrize("content", ["mine", [1, 2], {"score": "high"}])
def test_the_users_attributes_are_left_alone(content):
    def objective(trial):
        trial.set_user_attr("metrics", content)
        trial.set_user_attr("error", 0.25)
        return bowl(trial)

    result = paring.tune(objective, 2)
    assert result.best_trial.user_attrs == {"metrics": content, "error": 0.25}
    assert (result.best_metrics["score"], result.errors) == (result.best_value, [])
    study = optuna.create_study()
    study.optimize(objective, n_trials=5, callbacks=[paring.Stopper(5, target=1.0)])
    assert len(study.trials) == 1
