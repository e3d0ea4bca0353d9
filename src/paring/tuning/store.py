"""A study in an Optuna storage, which several processes on one machine may share."""

import getpass
import hashlib
import json
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from paring.errors import InputError, check_format, first_line
from paring.tuning.goal import Goal
from paring.tuning.history import RECORD, record_of
from paring.tuning.proposal import Proposal
from paring.tuning.result import REPORT_FILE
from paring.tuning.trial import Outcome

FORMAT_VERSION = 1
JOURNAL_FILE = "study.jsonl"
_LOCKS = "locks"


class Store:
    """Hold `lock` around each use. A running trial names its owner, who holds a lock of its own while it lives."""

    def __init__(self, storage: BaseStorage, name: str, goal: Goal, lock: FileLock, owner: str) -> None:
        self.lock = lock
        self._storage = storage
        self._goal = goal
        self._owner = owner
        self._forgiven = 0
        with _quiet():
            self.study = optuna.create_study(
                storage=storage, study_name=name, direction=goal.direction, load_if_exists=True
            )
        self._id = storage.get_study_id_from_name(name)

    def enter(self, program: Mapping[str, Any]) -> None:
        """Refuse to add to scores that mean something else. Failures before any score are put down to a bug."""
        goal, trials = self._goal, self.study.get_trials(deepcopy=False)
        wanted = json.loads(json.dumps({"metric": goal.metric, "limits": list(map(str, goal.limits)), **program}))
        stored = self._storage.get_study_system_attrs(self._id).get(RECORD)
        check_format("The study", stored["format"] if stored else 0, FORMAT_VERSION)
        scored = any(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in trials)
        before = (stored["setup"] if stored and scored else wanted) | {"direction": self.study.direction.name.lower()}
        now = wanted | {"direction": goal.direction}
        for name in before | now:
            if before.get(name) != now.get(name):
                was = json.dumps(before[name]) if name in before else "a Python function"
                raise InputError(
                    f"The study was begun with another {name} ({was:.120}), so its scores "
                    "can't be compared. Change that back, or start a new study."
                )
        if not (stored and scored):
            stored = {"format": FORMAT_VERSION, "setup": wanted, "forgiven": 0 if scored else len(trials)}
            self._storage.set_study_system_attr(self._id, RECORD, stored)
        self._forgiven = stored["forgiven"]

    @property
    def objective_code(self) -> str | None:
        """A hash of the function that last ran the study."""
        return self._storage.get_study_system_attrs(self._id)[RECORD].get("objective")

    def record_objective(self, code: str) -> None:
        stored = self._storage.get_study_system_attrs(self._id)[RECORD]
        if stored.get("objective") != code:
            self._storage.set_study_system_attr(self._id, RECORD, stored | {"objective": code})

    def trials(self) -> list[FrozenTrial]:
        """Those that count. Any whose owner has died is first put back to wait."""
        running = self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        for owner in {record_of(trial).get("owner") for trial in running} - {None, self._owner}:
            if not _is_held(Path(self.lock.lock_file).with_name(str(owner))):
                self.release(str(owner))
        return [
            trial
            for trial in self.study.get_trials(deepcopy=False)
            if not (trial.state == TrialState.FAIL and trial.number < self._forgiven)
            and not (trial.state == TrialState.RUNNING and not record_of(trial))
        ]

    def start(self, proposal: Proposal) -> FrozenTrial:
        record = {"owner": self._owner, "proposal": asdict(proposal)}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, system_attrs={RECORD: record})
        return self._storage.get_trial(self._storage.create_new_trial(self._id, template))

    def take(self, waiting: FrozenTrial) -> FrozenTrial:
        self._note(waiting, owner=self._owner)
        self._storage.set_trial_state_values(self._trial_id(waiting), TrialState.RUNNING)
        return self._storage.get_trial(self._trial_id(waiting))

    def put_back(self, trial: FrozenTrial, **notes: Any) -> None:
        self._note(trial, **notes)
        self._storage.set_trial_state_values(self._trial_id(trial), TrialState.WAITING)

    def release(self, owner: str | None = None) -> None:
        """Put back the running trials of an owner, by default this one."""
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if record_of(trial).get("owner") == (owner or self._owner):
                self.put_back(trial)

    def finish(self, trial: FrozenTrial, outcome: Outcome) -> None:
        storage, key = self._storage, self._trial_id(trial)
        for name in outcome.params:
            if name not in trial.params:  # it has some if an earlier attempt was killed just here
                distribution = outcome.distributions[name]
                storage.set_trial_param(key, name, distribution.to_internal_repr(outcome.params[name]), distribution)
        for step, value in outcome.steps.items():
            storage.set_trial_intermediate_value(key, step, value)
        facts = {"metrics": outcome.metrics, "error": outcome.error, "traceback": outcome.traceback}
        own = {name: content for name, content in facts.items() if content}
        self._note(trial, outcome=own)
        # Optuna's tools show user attributes, so copies go there, under the names that the user has left free.
        copies = {name: content for name, content in own.items() if name not in trial.user_attrs}
        for name, content in (copies | outcome.user_attrs).items():
            try:
                storage.set_trial_user_attr(key, name, content)
            except TypeError:  # the storage takes JSON only, and the score must not be lost over that
                storage.set_trial_user_attr(key, name, str(content))
        complete = outcome.state == TrialState.COMPLETE
        limits = {str(limit): limit.excess(outcome.metrics) for limit in self._goal.limits if complete}
        if constraints := outcome.constraints | limits:
            live = optuna.Trial(self.study, key)
            for name in constraints.keys() - trial.constraints.keys():
                live.set_constraint(name, constraints[name])
        storage.set_trial_state_values(key, outcome.state, [outcome.metrics[self._goal.metric]] if complete else None)

    def _note(self, trial: FrozenTrial, **notes: Any) -> None:
        self._storage.set_trial_system_attr(self._trial_id(trial), RECORD, {**record_of(trial), **notes})

    def _trial_id(self, trial: FrozenTrial) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)


@contextmanager
def open_store(
    folder: Path | None, storage: str | BaseStorage | None, name: str, goal: Goal, program: Mapping[str, Any]
) -> Iterator[Store]:
    """The study in `storage`, or else in `folder`, or else in memory. On leaving, no trial of its is running."""
    if folder:
        _check_folder(folder, storage is None)
    with _lock_folder(folder, storage, name) as locks:
        lock, owner = FileLock(locks / "study"), uuid.uuid4().hex
        with FileLock(locks / owner):
            with lock:
                try:
                    opened = _checkpoint(folder) if folder and storage is None else optuna.storages.get_storage(storage)
                except Exception as error:
                    place = "The storage" if storage else f"The study in {folder}"
                    raise InputError(f"{place} can't be opened: {first_line(error)}") from error
                store = Store(opened, name, goal, lock, owner)
                store.enter(program)
            try:
                yield store
            finally:
                with lock:
                    store.release()
                    (locks / owner).unlink()


def _check_folder(folder: Path, holds_study: bool) -> None:
    if folder.exists():
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else {""}
        # A study that is stored elsewhere leaves only its report here.
        if names and not names & {JOURNAL_FILE, _LOCKS} and (holds_study or names != {REPORT_FILE}):
            raise InputError(f"{folder} already holds something that isn't a study. Choose another folder.")


@contextmanager
def _lock_folder(folder: Path | None, storage: str | BaseStorage | None, name: str) -> Iterator[Path]:
    if storage is None and folder is None:
        with tempfile.TemporaryDirectory(prefix="paring-") as scratch:
            yield Path(scratch)
        return
    if folder and storage is None:
        locks = folder / _LOCKS
    else:
        # One storage goes by many spellings, so studies of one name share their locks.
        key = hashlib.sha256(f"{getpass.getuser()} {name}".encode()).hexdigest()[:16]
        locks = Path(tempfile.gettempdir()) / f"paring-locks-{key}"
    locks.mkdir(parents=True, exist_ok=True)
    yield locks


def _checkpoint(folder: Path) -> BaseStorage:
    path = folder / JOURNAL_FILE
    with path.open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)  # a full disk or a crash can leave half a line
    # Optuna's own lock would outlive a killed process.
    return JournalStorage(JournalFileBackend(str(path), FileLock(folder / _LOCKS / "journal")))  # type: ignore[arg-type]


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            path.unlink()
    except Timeout:
        return True
    return False


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
