"""One thread owns the engine. Others hand it requests, and hear of their tokens through its outbox.

A fault in one request is dealt with in the step. Whatever gets past that, or a step that never ends,
leaves the engine in no known state: everybody who waits is then told, and nothing more is accepted.
"""

import logging
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from tokenloom.cache.expiry import SWEEP_SECONDS
from tokenloom.core.collector import is_collecting
from tokenloom.core.engine import Engine
from tokenloom.core.outbox import Courier, Listener, Outbox
from tokenloom.errors import GenerationError, OverloadError
from tokenloom.request import Request, TokenEvent

T = TypeVar("T")
# The watchdog ticks so often in one time limit. It counts ticks, so a paused process doesn't look hung.
TICKS = 10
CLOSED = "The engine has been closed. Make a new LLM."

log = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine, step_timeout: float = 300, max_queue: int = sys.maxsize) -> None:
        self.max_queue = max_queue  # requests, running and waiting together
        self._engine: Engine | None = engine
        self.failure: str | None = None
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None is "stop"
        self._outbox = Outbox(self.cancel, self._fail)
        self._calls: set[Future] = set()
        self._lock = threading.RLock()  # so that every request gets one last event, from one thread
        self._refusal: str | None = None
        self._ended, self._ticks = threading.Event(), 0
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()
        threading.Thread(
            target=self._watch, args=[step_timeout], name="tokenloom-watchdog", daemon=True
        ).start()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise GenerationError(CLOSED)
        return self._engine

    def submit(
        self, requests: Collection[Request], listener: Listener, courier: Courier | None = None
    ) -> None:
        """Without a courier, the listener runs on a thread that all share, so it must return at once."""

        def add() -> None:
            for request in requests:
                self.engine.scheduler.add(request)

        with self._lock:
            if len(self._outbox.addresses) + len(requests) > self.max_queue:
                raise OverloadError(self.max_queue)
            self._post(add)
            self._outbox.expect(requests, listener, courier)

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
        """The garbage collector calls this for a dropped stream, so it takes no lock and never waits."""

        def finish() -> None:
            scheduler = self.engine.scheduler
            self._send([event for each in requests for event in scheduler.finish(each.id, "cancelled")])

        self._inbox.put(finish)

    def close(self) -> None:
        """Stops the engine and lets go of it, which frees the model even if this object lives on."""
        if is_collecting() or threading.current_thread() in (self._thread, self._outbox.thread):
            # A dropped LLM is closed on any thread. That may hold a lock, or be one of those that must end.
            threading.Thread(target=self._close, name="tokenloom-closing", daemon=False).start()
        else:
            self._close()

    def _close(self) -> None:
        self._inbox.put(None)
        self._ended.wait()
        if not self.failure:  # a hung thread would never be joined
            self._thread.join()
            self._outbox.thread.join()
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def _post(self, job: Callable[[], None]) -> None:
        if self._refusal:
            raise GenerationError(self._refusal)
        self._inbox.put(job)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._keep(self.engine.step(self._send))
            self._end(CLOSED)
        except BaseException as error:
            self._fail(error)

    def _keep(self, events: list[TokenEvent]) -> None:
        """Events wait until the next step is under way, unless a reply begins or ends with one."""
        with self._lock:
            self._outbox.add(events)
            if any(event.first or event.outcome for event in events):
                self._outbox.send()

    def _send(self, events: Sequence[TokenEvent] = ()) -> None:
        with self._lock:
            self._outbox.add(events)
            self._outbox.send()

    def _read_inbox(self) -> bool:
        """Does what has been posted, and sleeps while there is nothing to compute. False means stop."""
        posted = self._inbox.qsize()  # and no more, or a stream of calls would stall the steps
        while (posted := posted - 1) >= 0 or not self.engine.scheduler.busy:
            self._ticks = -1
            self._send()  # what was posted may take long
            job, self._ticks = self._next_job(), 0
            if job is None:
                return False
            job()
        self._ticks = 0
        return not self._refusal

    def _next_job(self) -> Callable[[], None] | None:
        """Until one comes, it looks after the cache."""
        cache = self.engine.scheduler.cache
        while self._inbox.empty() and cache.prepare_page():
            pass
        while True:
            cache.expire()
            with suppress(Empty):
                return self._inbox.get(timeout=None if cache.ttl is None else SWEEP_SECONDS)

    def _watch(self, step_timeout: float) -> None:
        while not self._ended.wait(step_timeout / TICKS):
            self._ticks += self._ticks >= 0
            if self._ticks > TICKS:
                self._end(
                    f"A step has hung for {step_timeout:g} s. Start again, or raise --step-timeout.",
                    True,
                )

    def _fail(self, error: BaseException) -> None:
        log.error("The engine has failed", exc_info=error)
        self._end(
            f"The engine has failed with {type(error).__name__}. See its log, and start it again.", True
        )

    def _end(self, message: str, failed: bool = False) -> None:
        with self._lock:
            if not self._refusal:
                self._refusal, self.failure = message, message if failed else None
                self._send([TokenEvent.failed(each, message) for each in self._outbox.addresses])
                self._outbox.close()
                for future in [future for future in list(self._calls) if not future.done()]:
                    future.set_exception(GenerationError(message))
        self._ended.set()
