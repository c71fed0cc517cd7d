"""Lets the models of one process use one folder together, under one size limit.

They share one disk tier, which the last of them closes. Their keys differ, so none finds another's blocks.
"""

import threading
from pathlib import Path
from typing import ClassVar

from tokenloom.cache.disk import DiskTier

Settings = tuple[Path, int, float | None]


class SharedDiskTier(DiskTier):
    _open: ClassVar[dict[Settings, "SharedDiskTier"]] = {}
    _opening = threading.Lock()

    def __init__(self, settings: Settings) -> None:
        super().__init__(*settings)
        self._settings, self._users = settings, 0

    @classmethod
    def open(cls, root: Path, limit: int, ttl: float | None) -> "SharedDiskTier":
        """Each call is to be matched by one `close`."""
        settings = root.resolve(), limit, ttl
        with cls._opening:
            tier = cls._open[settings] = cls._open.get(settings) or cls(settings)
            tier._users += 1
        return tier

    def close(self) -> None:
        self.leave_pools()
        with self._opening:
            self._users -= 1
            if not self._users:
                del self._open[self._settings]
                super().close()
