import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
import pytest
from optuna.trial import TrialState
from waiting import until

import paring


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def recording(path, then=lambda trial, attempt: None):
    """An objective that notes each run's trial, value and process in a file."""

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        with path.open("a") as file:
            file.write(f"{trial.number} {x} {os.getpid()}\n")
        then(trial, sum(line.split()[0] == str(trial.number) for line in path.read_text().splitlines()))
        return x

    return objective


def test_a_trial_whose_worker_is_killed_runs_again_but_not_for_ever(tmp_path):
    def die(trial, attempt):
        if (trial.number, attempt) == (3, 1) or trial.number == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    trials = paring.tune(recording(tmp_path / "runs", die), 8, workers=2).study.trials
    runs = Counter(tuple(line.split()[:2]) for line in lines(tmp_path / "runs"))
    assert runs == {(str(it.number), str(it.params["x"])): 2 if it.number in (3, 5) else 1 for it in trials}
    assert [it.number for it in trials if it.state != TrialState.COMPLETE] == [5]
    assert "died 2 times" in trials[5].user_attrs["error"]


def test_a_slow_trial_times_out_with_all_that_it_started(tmp_path):
    def hang(trial, _):
        if trial.number == 2:
            child = subprocess.Popen(["sleep", "600"])
            (tmp_path / "child").write_text(str(child.pid))
            child.wait()

    trials = paring.tune(recording(tmp_path / "runs", hang), 4, timeout=3).study.trials
    assert [it.state.name for it in trials] == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]
    assert "time-out" in trials[2].user_attrs["error"]
    assert trials[2].params["x"] == float(lines(tmp_path / "runs")[2].split()[1])
    until(lambda: is_gone(int((tmp_path / "child").read_text())))


def test_a_stop_lets_running_trials_finish_and_leaves_no_process(tmp_path):
    runs = tmp_path / "runs"

    def overlap(trial, _):
        while len(runs.read_text().splitlines()) < 3:
            time.sleep(0.02)
        time.sleep(trial.number)

    before = set(psutil.Process().children())
    result = paring.tune(recording(runs, overlap), workers=3, targets="score<=1")
    assert [it.state for it in result.study.trials] == [TrialState.COMPLETE] * 3
    assert result.decisions[-1].cause == "target"
    assert len({line.split()[2] for line in lines(runs)}) == 3
    assert set(psutil.Process().children()) <= before


SHARING = """
import sys, time, paring
def objective(trial):
    setting = trial.suggest_int("a", 0, 7), trial.suggest_int("b", 0, 5)
    time.sleep(0.05)
    print(setting)
    return sum(setting)
paring.tune(objective, 40, min_gain=0, storage=sys.argv[1])
"""


def test_eight_processes_starting_at_once_share_one_store(tmp_path):
    arguments = [sys.executable, "-c", SHARING, f"sqlite:///{tmp_path}/study.db"]
    processes = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    runs = [line for process in processes for line in process.communicate()[0].splitlines()]
    assert [process.returncode for process in processes] == [0] * 8
    assert len(runs) == len(set(runs)) == 40


PROGRAM = 'echo "$1 $2 $$" >> runs; if [ "$1" = 3 ] && [ ! -e go ]; then sleep 600; fi; echo "$2"'


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_resumes_after_a_kill_which_leaves_no_process(tmp_path, how):
    (tmp_path / "space.toml").write_text("x = { low = 0.0, high = 1.0 }")
    arguments = [sys.executable, "-m", "paring.cli", "tune", "--space", "space.toml", "--max-trials", "6", "--json"]
    arguments += ["--", "sh", "-c", PROGRAM, "sh", "{trial}", "{x}"]
    first = subprocess.Popen(arguments, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until(lambda: len(lines(tmp_path / "runs")) == 4)
    family = psutil.Process(first.pid).children(recursive=True)
    first.send_signal(how)
    assert first.wait() == (130 if how == signal.SIGINT else -how)
    until(lambda: all(is_gone(process.pid) for process in family))
    (tmp_path / "go").touch()
    result = json.loads(subprocess.run(arguments, cwd=tmp_path, capture_output=True, check=True).stdout)
    runs = [line.split()[:2] for line in lines(tmp_path / "runs")]
    assert [number for number, _ in runs] == list("0123345")
    assert runs[3] == runs[4]
    assert (result["trials"], result["best_value"]) == (6, min(float(x) for _, x in runs))


def test_an_objective_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(paring.InputError, match="can't be sent"):
        paring.tune(lambda trial: lock.locked(), workers=2)


def test_a_ray_cluster_runs_trials_on_both_nodes_and_survives_a_killed_worker(cluster, tmp_path):
    (tmp_path / "space.toml").write_text("x = { low = 0.0, high = 1.0 }")
    program = """
        touch "$NODE_NAME"; until [ -e head ] && [ -e other ]; do sleep 0.1; done
        if [ "$1" = 4 ] && mkdir once; then kill -9 $PPID; fi
        echo "on $NODE_NAME"; echo "$2"
    """
    arguments = [sys.executable, "-m", "paring.cli", "tune", "--space", "space.toml", "--max-trials", "14", "--json"]
    arguments += ["--ray", cluster, "--", "sh", "-c", program, "sh", "{trial}", "{x}"]
    result = json.loads(subprocess.run(arguments, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    logs = [lines(tmp_path / "paring-study" / "logs" / f"{number}.log") for number in range(14)]
    assert {log[-2] for log in logs} == {"on head", "on other"}
    assert result["best_value"] == min(float(log[-1]) for log in logs)
    assert (tmp_path / "once").exists()
