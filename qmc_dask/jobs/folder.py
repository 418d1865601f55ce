"""A job's folder, which is the only record of the job: nothing in it needs a scheduler to be read.

job.json                    the settings; written once
submission.json             the latest submission
cancel.json                 the submission that is to stop
attempts/0001/claim.json    made by an exclusive create, so that each driver has a folder of its own
attempts/0001/status.json   state and progress, rewritten as a heartbeat
attempts/0001/log.txt, checkpoint.zarr, data.zarr
"""

import itertools
import json
import platform
import time
from typing import Any, NamedTuple

from qmc_dask.errors import StorageError
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import Location

VERSION = 1
HEARTBEAT = 1.0  # Seconds between a driver's writes of its status.
LEASE = 15.0  # Seconds of silence after which it counts as lost.
EVICTED = "evicted"  # The last stage of an attempt whose worker was closed. Dask will start another.
ACTIVE = ("queued", "running")


class Folder(NamedTuple):
    url: str

    @classmethod
    def open(cls, path: Location) -> Folder:
        folder = cls(locations.locate(path))
        if (settings := folder.read("job.json")) is None:
            raise StorageError(f"{redact(folder.url)} is not a job folder.")
        if settings["version"] > VERSION:
            raise StorageError(
                f"This job has format version {settings['version']}, newer than {VERSION}. Upgrade qmc_dask."
            )
        return folder

    def read(self, name: str) -> Any:
        try:
            return locations.read_json(f"{self.url}/{name}")
        except ValueError as error:
            raise StorageError(f"{redact(self.url)}/{name} is damaged.") from error

    def write(self, name: str, content: Any) -> None:
        locations.write_json(f"{self.url}/{name}", content)

    def attempts(self) -> list[str]:
        """Their folders, relative to this one, newest first."""
        numbers = [name for name in locations.names_in(f"{self.url}/attempts") if name.isdecimal()]
        return [f"attempts/{name}" for name in sorted(numbers, key=int, reverse=True)]

    def create(self, name: str, content: Any) -> bool:
        """Write a file unless it exists, and tell whether we were first."""
        return locations.create(f"{self.url}/{name}", json.dumps(content, indent=1).encode())

    def claim(self) -> str:
        """A new attempt's folder, which no other driver can have."""
        names = (f"attempts/{number:04}" for number in itertools.count(len(self.attempts()) + 1))
        return next(
            name for name in names if self.create(f"{name}/claim.json", {"host": platform.node(), "time": time.time()})
        )

    def newest(self, name: str) -> str | None:
        """The newest published store or checkpoint of this name, from any attempt."""
        urls = (f"{self.url}/{attempt}/{name}" for attempt in self.attempts())
        return next(filter(groups.is_published, urls), None)

    def fruitless_deaths(self, key: str) -> int:
        """How many of this submission's drivers have died since one saved anything. Evictions do not count."""
        deaths = 0
        for attempt in self.attempts()[1:]:
            report = self.read(f"{attempt}/status.json") or {"key": key, "stage": "starting"}
            has_saved = any(groups.is_published(f"{self.url}/{attempt}/{x}") for x in ("checkpoint.zarr", "data.zarr"))
            if has_saved or report["key"] != key:
                break
            deaths += report["stage"] != EVICTED
        return deaths

    def is_cancelled(self, key: str) -> bool:
        return self.read("cancel.json") == {"key": key}

    def status(self) -> dict[str, Any]:
        submission = self.read("submission.json") or {"key": "", "time": 0.0}
        reports = (self.read(f"{attempt}/status.json") for attempt in self.attempts())
        report: dict[str, Any] = next(filter(None, reports), {"state": "queued", "key": None})
        if report["key"] != submission["key"]:
            report = {"state": "queued", "updated": submission["time"]}
        if report["state"] == "running" and time.time() - report["updated"] > LEASE:
            report["state"] = "queued" if report["stage"] == EVICTED else "lost"
        if report["state"] in ("queued", "lost") and self.is_cancelled(submission["key"]):
            report["state"] = "cancelled"
        report.pop("key", None)
        return report | {"model": self.read("job.json")["model"], "scheduler": submission.get("scheduler")}
