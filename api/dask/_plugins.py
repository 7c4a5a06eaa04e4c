"""What a job keeps on the cluster: its model on each worker, and a plugin that tidies up after its client."""

import asyncio
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

from treadle._model import Model
from treadle.engine import ThreadedEngine
from treadle.executor import Executor
from treadle.executor.random import drawing_with
from treadle.host.fork import ProcessLock
from treadle.ops.user import UserOp
from treadle.subgraph.backends import Backend


class _Pickler(cloudpickle.Pickler):
    """Sends a user's op whole instead of by name, since no worker has registered it."""

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, UserOp):
            return item.__reduce_ex__(self.proto)
        return super().reducer_override(item)


class Resident(WorkerPlugin):
    """A model on a worker. The scheduler also gives a plugin to the workers that join or restart later."""

    def __init__(self, model: Model, backend: Backend | None) -> None:
        _Pickler(stream := io.BytesIO()).dump((model, backend))
        self._packed = stream.getvalue()

    def setup(self, worker: Worker) -> None:
        # The worker's threads share this engine, so one batch may use them all and many use one each.
        self._engine = ThreadedEngine(worker.state.nthreads)
        self._lock = ProcessLock()
        self._model: tuple[Model, Backend | None] | None = None
        self._executor: Executor | None = None

    async def teardown(self, worker: Worker) -> None:
        await asyncio.to_thread(self._engine.close)

    def executor(self, inputs: dict[str, np.ndarray]) -> Executor:
        """Unpack and bind on first use. In `setup`, that would hold up the worker's heartbeats."""
        with self._lock():
            if self._model is None:
                self._model, self._packed = pickle.loads(self._packed), b""
            if self._executor is None:
                model, backend = self._model
                self._executor = model._bound_to(inputs, backend, self._engine)
            return self._executor


def run_batch(job: str, inputs: dict[str, np.ndarray], key: np.ndarray | None) -> list[np.ndarray]:
    """The task for one batch. Its random key comes with it, so that any worker gives the same answer."""
    executor = get_worker().plugins[job].executor(inputs)
    with drawing_with(key):
        return executor.run(inputs)


class CleanupPlugin(SchedulerPlugin):
    """Removes a job's model from a shared cluster if its client goes away without doing so."""

    def __init__(self, job: str, client: str) -> None:
        self._job, self._client = job, client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self._job)
            if self._job in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self._job)
