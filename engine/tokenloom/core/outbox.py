"""Takes events from the engine's thread to those who asked for them, and lets other threads do the rest.

Turning tokens into text, parsing, counting and logging all cost more than the engine's own share of a token.
So each listener names a `Courier`, which runs it elsewhere: on the server's event loop, or on a thread that
is there for the purpose. A step's events go to a courier in one parcel, which wakes it once.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from tokenloom.request import Request, TokenEvent

Listener = Callable[[TokenEvent], None]
Courier = Callable[[Callable[[], None]], object]  # runs functions on another thread, in the order given

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Address:
    listener: Listener
    courier: Courier
    failed: bool = False  # the listener has been told that it failed, and hears no more


Parcel = list[tuple[Address, TokenEvent]]


class Outbox:
    """Gathers events until they are sent. It has no lock: its owner lets one thread in at a time."""

    def __init__(self, cancel: Callable[[list[Request]], None], give_up: Callable[[Exception], None]) -> None:
        """When a listener fails, its request goes to `cancel`, and the listener is told so.

        If it fails at that too, its reader would wait for ever, so the error goes to `give_up`.
        """
        self._cancel, self._give_up = cancel, give_up
        self.addresses: dict[Request, Address] = {}  # of the requests that are yet to end
        self._events: list[TokenEvent] = []
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run_errands, name="tokenloom-replies", daemon=True)
        self.thread.start()

    def expect(self, requests: Collection[Request], listener: Listener, courier: Courier | None) -> None:
        self.addresses |= {request: Address(listener, courier or self._errands.put) for request in requests}

    def add(self, events: Iterable[TokenEvent]) -> None:
        self._events += events

    def send(self) -> None:
        parcels: defaultdict[Courier, Parcel] = defaultdict(list)
        for event in self._events:
            if address := self.addresses.get(event.request):
                parcels[address.courier].append((address, event))
                if event.outcome:
                    del self.addresses[event.request]
        self._events.clear()
        for courier, parcel in parcels.items():
            with suppress(RuntimeError):  # an event loop that has closed has no listeners left
                courier(partial(self._deliver, parcel))

    def close(self) -> None:
        self._errands.put(None)

    def _run_errands(self) -> None:
        while errand := self._errands.get():
            errand()
            del errand  # or the last reply would be kept for as long as the engine is idle

    def _deliver(self, parcel: Parcel) -> None:
        for address, event in parcel:
            try:
                if not address.failed:
                    address.listener(event)
            except Exception as error:
                log.exception("A reply could not be written")
                self._fail(address, event.request, error)

    def _fail(self, address: Address, request: Request, error: Exception) -> None:
        address.failed = True
        self._cancel([request])
        try:
            address.listener(TokenEvent.failed(request, f"The reply failed with {type(error).__name__}."))
        except Exception as second_error:
            self._give_up(second_error)
