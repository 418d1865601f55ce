"""A real S3 server on loopback, which the soak and the tests stop and start at will."""

import logging
from contextlib import contextmanager

from moto.server import ThreadedMotoServer

SECRET = "dummy-secret-key"


class ObjectStore:
    """What it holds lies in this process, and outlasts an outage."""

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._start(port=0)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # So that an outage reaches our own code at once.
            "NO_PROXY": "127.0.0.1",
        }
        return self

    def __exit__(self, *exception):
        self.server.stop()

    @contextmanager
    def outage(self):
        self.server.stop()
        try:
            yield
        finally:
            self._start(self.port)

    def _start(self, port):
        self.server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]
