"""One thread owns the engine. Others hand it requests, and it calls them back with events."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from tokenloom.core.engine import Engine
from tokenloom.errors import GenerationError
from tokenloom.plan import FinishReason, Request, TokenEvent

T = TypeVar("T")
Listener = Callable[[TokenEvent], None]

log = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None is "stop"
        self._listeners: dict[Request, Listener] = {}
        self._closing = threading.Lock()  # so that no request is posted behind the "stop"
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        """The listener is called on the engine's thread, and must return at once."""

        def add() -> None:
            for request in requests:
                self._listeners[request] = listener
                self.engine.scheduler.add(request)

        self._post(add)

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        self._post(run)
        return future

    def _post(self, job: Callable[[], None]) -> None:
        with self._closing:
            if self._closed:
                raise GenerationError("The engine has been closed. Make a new LLM.")
            self._inbox.put(job)

    def cancel(self, requests: Iterable[Request]) -> None:
        self._inbox.put(lambda: self._finish(requests, "cancelled"))

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._read_inbox():
            try:
                events = self.engine.step()
            except Exception as error:
                log.exception("A step failed")
                self._finish(
                    self.engine.scheduler.running, "error", f"The engine failed in a step: {error!r}"
                )
            else:
                self._deliver(events)
        self._finish(self._listeners, "error", "The engine was closed before the reply was finished.")

    def _read_inbox(self) -> bool:
        """Does what was posted, and sleeps while there is nothing to compute. False means stop."""
        while not self.engine.scheduler.busy or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return False
            job()
        return True

    def _finish(self, requests: Iterable[Request], reason: FinishReason, error: str | None = None) -> None:
        for request in list(requests):
            self._deliver(self.engine.scheduler.finish(request, reason, error=error))

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            listener = self._listeners.pop(event.request) if event.outcome else self._listeners[event.request]
            listener(event)
