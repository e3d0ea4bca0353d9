import dataclasses

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution

import paring
from paring.tuning.forecast import HORIZON, Forecast, accuracy, search_accuracy
from paring.tuning.rule import Evidence, Monitor, decide
from paring.tuning.space import Space
from paring.tuning.surrogate import KernelParameters, _likelihood_gradient

optuna.logging.set_verbosity(optuna.logging.WARNING)
HOPELESS = Evidence(trials=50, targets_met=False, improved=False, gain=0.001, accuracy=0.9, search_accuracy=0.0)


@pytest.mark.parametrize(
    ("changes", "cause", "stop"),
    [
        ({"targets_met": True, "improved": True, "gain": None}, "target", True),
        ({"gain": None}, "too early", False),
        ({"improved": True}, "improved", False),
        ({"gain": 0.2}, "gain ahead", False),
        ({"search_accuracy": 0.9}, "no gain ahead", True),
        ({"accuracy": 0.01, "search_accuracy": 0.45}, "searching", False),
        ({"accuracy": 0.01, "gain": 0.2}, "stalled", True),
    ],
)
def test_each_row_of_the_decision_table(changes, cause, stop):
    decision = decide(dataclasses.replace(HOPELESS, **changes), min_gain=0.05)
    assert (decision.cause, decision.stop) == (cause, stop)


def test_always_saying_no_is_not_accurate_although_most_trials_gain_nothing():
    scores = 1 - 0.05 * (np.arange(150) // 25)

    def judged(gain):
        return accuracy(scores, [Forecast(gain, 0.03, 1.0, None)] * len(scores))

    assert judged(0.0) < 0.1
    assert judged(0.03) == pytest.approx(0.5)
    assert judged(0.05 * HORIZON / 25) > 0.7


def test_a_searchs_record_counts_neither_ties_nor_wins_within_the_noise():
    noise = np.random.default_rng(0).normal(0, 1e-3, 40)
    assert search_accuracy(np.ones(40)) == 0
    assert search_accuracy(np.repeat([2.0, 1.0], 20) + noise) == 1
    assert search_accuracy(np.array([*np.arange(10.0), *np.repeat([20.0, 19.0], 20)])) == 0


def test_a_search_that_keeps_improving_runs_its_whole_budget():
    monitor, space = Monitor(200, 0.05, 1), Space()
    space.learn_axes({"x": FloatDistribution(0, 1)})
    chance = np.random.default_rng(0)
    points = chance.random((200, 1))
    for count in range(1, 201):
        monitor.add(0.995**count + 0.01 * chance.random(), False, space, points[:count])
    assert [decision.cause for decision in monitor.decisions if decision.stop] == ["budget"]


def test_the_surrogates_gradient_is_that_of_its_likelihood():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    chance = np.random.default_rng(0)
    features, targets, logs = chance.random((30, 3)), chance.normal(size=30), chance.normal(size=5) - 1
    kernel = kernels.Matern(np.exp(logs[:3]), nu=2.5) * kernels.ConstantKernel(np.exp(logs[3]))
    reference = GaussianProcessRegressor(kernel + kernels.WhiteKernel(np.exp(logs[4])), alpha=1e-5, optimizer=None)
    _, expected = reference.fit(features, targets).log_marginal_likelihood(logs, eval_gradient=True)
    actual = _likelihood_gradient(features, np.arange(3), targets, KernelParameters(logs, np.zeros(5)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def bowl(trial):
    return 1 + (trial.suggest_float("x", -1, 1) - 0.3) ** 2 + trial.suggest_float("y", -1, 1) ** 2


def stopped(objective, stopper, direction="minimize", **options):
    study = optuna.create_study(direction=direction, sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=300, callbacks=[stopper], **options)
    return study


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_one_line_stops_an_optuna_study_near_its_optimum(direction, sign):
    stopper = paring.Stopper(max_trials=200)
    study = stopped(lambda trial: sign * bowl(trial), stopper, direction)
    assert 20 <= len(study.trials) < 120
    assert abs(study.best_value) < 1.02
    assert len(stopper.decisions) == len(study.trials)
    assert study.user_attrs["stopped"] == stopper.decisions[-1].reason


def test_a_stopper_stops_at_its_target_and_counts_earlier_trials():
    study = stopped(bowl, paring.Stopper(target=1.05))
    assert [trial.value <= 1.05 for trial in study.trials].index(True) == len(study.trials) - 1
    before = len(study.trials)
    study.optimize(bowl, n_trials=300, callbacks=[paring.Stopper(before + 3, min_gain=0)])
    assert len(study.trials) == before + 3


@pytest.mark.parametrize("threads", [1, 2])
def test_a_stopper_takes_failed_pruned_and_infinite_trials_and_threads(threads):
    def awkward(trial):
        value = bowl(trial)
        if trial.number % 7 == 0:
            raise optuna.TrialPruned
        return {1: float("nan"), 2: float("inf"), 3: -float("inf")}.get(trial.number % 7, value)

    stopper = paring.Stopper(200)
    study = stopped(awkward, stopper, n_jobs=threads)
    # With threads, Optuna seeds its sampler anew, and a trial may still be running when the stop comes.
    first_stop = next(decision for decision in stopper.decisions if decision.stop)
    assert first_stop.evidence.trials <= len(study.trials) < (200 if threads == 1 else 300)
    assert len(stopper.decisions) == len(study.trials)
    assert all(decision.evidence.gain is None or 0 < decision.evidence.gain < np.inf for decision in stopper.decisions)
