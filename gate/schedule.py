"""Decides when each section runs.

Sections start in their order, as many at once as the card's memory and the cores allow, and compile side by
side. When one is ready to time something, all the others are paused until it has finished. So a timing has
the card and the cores to itself, and need not wait for a slow check to end.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gate.process import TRACEBACK_SECONDS, SectionProcess, Status

POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Limits:
    gigabytes: float  # on the card, for all the sections that run at once
    processes: int
    seconds: float  # for the whole run
    section_seconds: float  # so that a hung section gives up its memory to those that wait
    turn_seconds: float  # so that a hung timing doesn't keep the others paused
    pauses: bool = True


class Schedule:
    def __init__(self, processes: list[SectionProcess], limits: Limits) -> None:
        self.processes, self.limits = processes, limits
        self._paused: list[SectionProcess] = []

    def run(self, save: Callable[[], None]) -> None:
        """`save` is called several times a second, and once more however the run ends."""
        start = last = time.monotonic()
        try:
            while (self._with("running") or self._with("not started")) and last - start < self.limits.seconds:
                if not any(process.turn_seconds is not None for process in self.processes):
                    self._next_turn_or_share()
                time.sleep(POLL_SECONDS)
                now = time.monotonic()
                self._follow(now - last)
                last = now
                save()
            stop(self._with("running"), "out of time", "It was stopped at the gate's deadline.")
        finally:
            stop(self._with("running"), "failed", "It was stopped because the gate was interrupted.")
            save()

    def _with(self, status: Status) -> list[SectionProcess]:
        return [process for process in self.processes if process.status == status]

    def _next_turn_or_share(self) -> None:
        for process in self._paused:
            if process.status == "running":
                process.resume()
        self._paused = []
        first = next((process for process in self.processes if process.wants_turn), None)
        if first is None:
            self._start_what_fits()
            return
        if self.limits.pauses:
            self._paused = [process for process in self._with("running") if process is not first]
            for process in self._paused:
                process.pause()
            time.sleep(POLL_SECONDS)  # for the card to finish what they had already launched
        first.give_turn()

    def _start_what_fits(self) -> None:
        """A small section never overtakes a large one, which might then wait for ever."""
        for process in self._with("not started"):
            running = self._with("running")
            needed = sum(each.section.gigabytes for each in [*running, process])
            if running and (needed > self.limits.gigabytes or len(running) >= self.limits.processes):
                return
            process.start()

    def _follow(self, elapsed: float) -> None:
        for process in self._with("running"):
            if process not in self._paused and not process.wants_turn:
                process.seconds += elapsed
            if process.turn_seconds is not None:
                process.turn_seconds += elapsed
            process.poll()
            if (process.turn_seconds or 0) > self.limits.turn_seconds:
                stop([process], "out of time", "It was stopped for keeping the machine to itself too long.")
            elif process.status == "running" and process.seconds > self.limits.section_seconds:
                stop([process], "out of time", "It was stopped at the time limit for one section.")


def stop(processes: list[SectionProcess], status: Status, why: str) -> None:
    for process in processes:
        process.abort()
    deadline = time.monotonic() + TRACEBACK_SECONDS
    for process in processes:
        process.bury(deadline - time.monotonic(), status, why)
