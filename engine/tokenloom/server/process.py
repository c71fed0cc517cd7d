"""The life of a serving process: its open files, signals, and what it does when an engine fails."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

# Longer than clients keep an idle connection, so that the server never closes one that is being reused.
KEEP_ALIVE_SECONDS = 120
FAILING_SECONDS = 2  # for errors to be sent, and for /health to be seen failing
SWITCH_SECONDS = 0.0005
MOST_FILES = 65_536
FULL_SECONDS = 0.01  # between two looks at whether another connection has room

log = logging.getLogger(__name__)


def room_for_requests() -> int:
    """Each connection is an open file. This lifts the limit on those as far as a process may by itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted, hard))
    # The other half is for idle connections, for those being refused, and for the server's own files.
    return soft // 2 if soft >= 0 else sys.maxsize


def favour_the_engine() -> None:
    gc.freeze()  # or each full collection would walk every object of torch and Numba, between two tokens
    # A step takes the interpreter lock back many times. Beside a busy thread, each wait is 5 ms by default.
    sys.setswitchinterval(SWITCH_SECONDS)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, failure: Callable[[], str | None]) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_keep_alive=KEEP_ALIVE_SECONDS))
        self._failure = failure

    def serve_until_stopped(self, listener: socket.socket, announce: Callable[[], None]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # from before the announcement until the process ends
            signal.signal(number, self.handle_exit)
        announce()
        threading.Thread(target=self._exit_on_failure, daemon=True).start()
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        """The event loop would take connections until the files ran out, and then drop the rest unanswered.

        This leaves them in the system's queue until there is room.
        """
        loop, most = asyncio.get_running_loop(), room_for_requests() * 3 // 2
        protocol: Any = self.config.http_protocol_class
        settings = {
            "config": self.config,
            "server_state": self.server_state,
            "app_state": self.lifespan.state,
        }
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        while True:
            while len(self.server_state.connections) >= most:
                await asyncio.sleep(FULL_SECONDS)
            try:
                connection, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(partial(protocol, **settings), connection)
            except OSError:  # the client has gone already, or something else has taken the last file
                await asyncio.sleep(FULL_SECONDS)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
        sys.stderr.write("Finishing the requests in flight. Signal again to stop at once.\n")

    def _exit_on_failure(self) -> None:
        while not (failure := self._failure()):
            time.sleep(0.2)
        log.error(failure)
        time.sleep(FAILING_SECONDS)
        os._exit(1)  # a hung thread would block an orderly exit
