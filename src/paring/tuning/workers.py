"""Workers: in this process, in local processes, or on a Ray cluster. Each holds a `Runner`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

import cloudpickle

from paring.errors import InputError, first_line
from paring.tuning.parent_watch import watching_parent
from paring.tuning.trial import Objective, Runner

_START = "import sys; from paring.tuning.workers import serve; serve(int(sys.argv[1]))"


class Worker(Protocol):
    def submit(self, method: str, argument: Any) -> "Future[Any]":
        """Call a method of the runner. The future fails if the worker dies."""

    def kill(self) -> None: ...


class InlineWorker:
    def __init__(self, objective: Objective) -> None:
        self._runner = Runner(objective)

    def submit(self, method: str, argument: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_result(getattr(self._runner, method)(argument))
        return future

    def kill(self) -> None:
        """Nothing runs between calls."""


class ProcessWorker:
    """A process of its own, so that it can be killed alone, with all that it has started."""

    def __init__(self, runner: bytes) -> None:
        self._stack = ExitStack()
        self._connection, theirs = Pipe()
        self._stack.callback(self._connection.close)
        self._thread = self._stack.enter_context(ThreadPoolExecutor(1))
        with theirs:
            self._stack.enter_context(
                watching_parent(
                    [sys.executable, "-u", "-P", "-c", _START, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                )
            )
        self._thread.submit(self._connection.send_bytes, runner)

    def submit(self, method: str, argument: Any) -> "Future[Any]":
        def call() -> Any:
            self._connection.send_bytes(cloudpickle.dumps((method, argument)))
            return self._connection.recv()

        return self._thread.submit(call)

    def kill(self) -> None:
        self._stack.close()


def serve(descriptor: int) -> None:
    """The life of a worker process. Its only peer is the process that started it."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)  # or a fork would hide this worker's death
    with suppress(EOFError, BrokenPipeError):
        runner = connection.recv()
        while True:
            method, argument = connection.recv()
            connection.send_bytes(cloudpickle.dumps(getattr(runner, method)(argument)))


class _Actor:
    """A runner on a Ray node."""

    def __init__(self, runner: bytes) -> None:
        self._runner = cloudpickle.loads(runner)

    def call(self, method: str, argument: Any) -> Any:
        return getattr(self._runner, method)(argument)


class RayWorker:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def submit(self, method: str, argument: Any) -> "Future[Any]":
        return self._actor.call.remote(method, argument).future()

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)


def local_workers(objective: Objective) -> Callable[[], Worker]:
    runner = _packed(objective, same_machine=True)
    return lambda: ProcessWorker(runner)


def _packed(objective: Objective, same_machine: bool) -> bytes:
    """A runner as bytes. It takes what it needs of the objective's module along, if a worker may not find that."""
    module = inspect.getmodule(objective.func if isinstance(objective, partial) else objective)
    package = module.__name__.partition(".")[0] if module else "paring"
    with ExitStack() as stack:
        if package != "paring" and not (same_machine and PathFinder.find_spec(package)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(Runner(objective))
        except Exception as error:
            raise InputError(
                f"The objective can't be sent to a worker: {first_line(error)}. Open such things inside it."
            ) from error


@contextmanager
def ray_workers(objective: Objective, address: str, gpus: float) -> Iterator[tuple[Callable[[], Worker], int]]:
    """A way to start workers on the cluster, and how many it has room for."""
    if address in ("", "local"):  # Ray would start a cluster of its own, which asks the network what cloud it is in
        raise InputError("--ray takes the address of a running cluster, or auto. For this machine, give --workers.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise InputError('--ray needs Ray. Run: pip install "ray>=2.50"') from error
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level="ERROR", log_to_driver=False)
            except Exception as error:
                raise InputError(f"The Ray cluster at {address} can't be joined: {first_line(error)}") from error
            stack.callback(ray.shutdown)
        resources = ray.cluster_resources()
        room = min(resources.get("CPU", 0), resources.get("GPU", 0) / gpus if gpus else float("inf"))
        actor = ray.remote(num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD")(_Actor)
        shared = ray.put(_packed(objective, same_machine=False))
        yield (lambda: RayWorker(actor.remote(shared))), max(1, int(room))
