"""Real `dask scheduler` and `dask worker` processes on loopback, which the soak and the tests kill at will."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {condition}.")
        time.sleep(0.03)
    return result


class Processes:
    def __init__(self, folder, workers=2, worker_flags=("--no-nanny",), **environment):
        self.folder, self.worker_flags, self.environment = Path(folder), worker_flags, environment
        self.file, self.workers, self.scheduler = self.folder / "scheduler.json", [], None
        self.restart(workers)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill(self.scheduler, *self.workers)

    def restart(self, workers):
        """A new scheduler, and new workers."""
        self.kill(*filter(None, [self.scheduler]), *self.workers)
        self.file.unlink(missing_ok=True)
        self.scheduler = self._start("scheduler", "--port=0")
        for _ in range(workers):
            self.add_worker()
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def add_worker(self, *flags, **environment):
        flags = "--nthreads=1", f"--local-directory={self.folder}", *self.worker_flags, *flags
        self.workers.append(self._start("worker", *flags, **environment))
        return self.workers[-1]

    def kill(self, *processes):
        for process in processes:
            process.kill()
            process.wait()
        self.workers = [worker for worker in self.workers if worker not in processes]

    def _start(self, role, *flags, **environment):
        command = [sys.executable, "-m", "dask", role, f"--scheduler-file={self.file}", "--host=127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0", *flags]
        with open(self.folder / "cluster.log", "a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.environment | environment)
