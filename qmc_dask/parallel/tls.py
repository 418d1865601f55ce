"""Importing this keeps one broken TLS connection from breaking the others. Dask's processes take it as `--preload`.

Python leaves OpenSSL's error in the thread's queue, and the next read on any connection then reports it.
So a scheduler would drop healthy workers whenever a peer hung up at the wrong moment.
"""

import ssl
from contextlib import suppress

from tornado.iostream import SSLIOStream

_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_close = SSLIOStream.close_fd


def _close_and_clear_errors(stream: SSLIOStream) -> None:
    try:
        _close(stream)
    finally:
        with suppress(ssl.SSLError):  # No public call only empties the queue, but this one does as it fails.
            _CONTEXT.set_ciphers("")


SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[assignment, method-assign]
