"""One thread owns the engine. Others hand it requests, and it calls them back with events.

A fault in one request is dealt with in the step. Whatever gets past that, or a step that never ends,
leaves the engine in no known state: everybody who waits is then told, and nothing more is accepted.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from tokenloom.core.engine import Engine
from tokenloom.errors import GenerationError, OverloadError
from tokenloom.plan import Outcome, Request, TokenEvent

T = TypeVar("T")
Listener = Callable[[TokenEvent], None]
TICKS = (
    10  # of the watchdog in one time limit. It counts them, so a paused process isn't taken for a hung one
)

log = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine, step_timeout: float = 300) -> None:
        self.engine = engine
        self.failure: str | None = None
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None is "stop"
        self._listeners: dict[Request, Listener] = {}
        self._calls: set[Future] = set()
        self._lock = threading.RLock()  # so that every request gets one last event, from one thread
        self._refusal: str | None = None
        self._ended, self._ticks = threading.Event(), 0
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()
        threading.Thread(
            target=self._watch, args=[step_timeout], name="tokenloom-watchdog", daemon=True
        ).start()

    def submit(self, requests: Collection[Request], listener: Listener, most: int | None = None) -> None:
        """The listener is called on the engine's thread, and must return at once."""

        def add() -> None:
            for request in requests:
                self.engine.scheduler.add(request)

        with self._lock:
            if most is not None and len(self._listeners) + len(requests) > most:
                raise OverloadError(most)
            self._post(add)
            self._listeners |= dict.fromkeys(requests, listener)

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` between two steps, and waits for it."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            self._post(run)
            self._calls.add(future)
        try:
            return future.result()
        finally:
            self._calls.discard(future)

    def cancel(self, requests: Iterable[Request]) -> None:
        finish = self.engine.scheduler.finish
        self._inbox.put(
            lambda: self._deliver([event for each in requests for event in finish(each, "cancelled")])
        )

    def close(self) -> None:
        self._inbox.put(None)
        self._ended.wait()

    def _post(self, job: Callable[[], None]) -> None:
        if self._refusal:
            raise GenerationError(self._refusal)
        self._inbox.put(job)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._deliver(self.engine.step())
            self._end("The engine has been closed. Make a new LLM.")
        except BaseException as error:
            log.exception("The engine has failed")
            self._end(
                f"The engine has failed with {type(error).__name__}. See its log, and start it again.", True
            )

    def _read_inbox(self) -> bool:
        """Does what has been posted, and sleeps while there is nothing to compute. False means stop."""
        posted = self._inbox.qsize()  # and no more, or a stream of calls would stall the steps
        while (posted := posted - 1) >= 0 or not self.engine.scheduler.busy:
            self._ticks = -1
            while self._inbox.empty() and self.engine.scheduler.cache.prepare_block():
                pass
            job, self._ticks = self._inbox.get(), 0
            if job is None:
                return False
            job()
        self._ticks = 0
        return not self._refusal

    def _watch(self, step_timeout: float) -> None:
        while not self._ended.wait(step_timeout / TICKS):
            self._ticks += self._ticks >= 0
            if self._ticks > TICKS:
                self._end(
                    f"A step has hung for {step_timeout:g} s. Start again, or raise --step-timeout.",
                    True,
                )

    def _end(self, message: str, failed: bool = False) -> None:
        with self._lock:
            if not self._refusal:
                self._refusal, self.failure = message, message if failed else None
                self._deliver([TokenEvent(each, (), Outcome.failed(message)) for each in self._listeners])
                for future in [future for future in list(self._calls) if not future.done()]:
                    future.set_exception(GenerationError(message))
        self._ended.set()

    def _deliver(self, events: list[TokenEvent]) -> None:
        with self._lock:
            for event in events:
                if listener := self._listeners.get(event.request):
                    try:
                        listener(event)
                    except Exception as error:
                        log.exception("A reply could not be written")
                        self.cancel([event.request])
                        event = TokenEvent(
                            event.request,
                            (),
                            Outcome.failed(f"The reply failed with {type(error).__name__}."),
                        )
                        listener(event)
                    if event.outcome:
                        del self._listeners[event.request]
