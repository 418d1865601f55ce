"""Ctrl-C and SIGTERM, put off until the loop is between iterations."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Give a call that raises the first signal received. Raised at once, it could strike while a lock is held.

    A second signal is not put off, and nor is one that the program has its own handler for.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number, usual in _USUAL.items() if is_main and signal.getsignal(number) == usual]
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) > 1:
            raise _interruption(number)

    def raise_any() -> None:
        if received:
            raise _interruption(received[0])

    for number in taken:
        signal.signal(number, note)
    try:
        yield raise_any
    except Exception:
        raise_any()  # Or an error that is outlasted would swallow the signal.
        raise
    else:
        raise_any()
    finally:
        for number in taken:
            signal.signal(number, _USUAL[number])


def _interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
