"""Holds Python's shutdown back until Gloo has let go of the tensors of ckpt's collectives.

Gloo's thread drops them after it has reported the result, and takes the GIL to do so. If Python
starts to shut down while that thread waits for the GIL, the process aborts.
"""

import atexit
import os
import sys
import time
from collections import deque
from typing import Any

_EXIT_SECONDS = 1.0
_MOST_LOANS = 64


class _Loan:
    """While C++ shares a tensor, PyTorch keeps one more reference to its Python object."""

    def __init__(self, tensors: list[Any]) -> None:
        self._tensors = tensors
        self._unshared = self._references()

    def _references(self) -> int:
        return sum(map(sys.getrefcount, self._tensors))

    def is_out(self) -> bool:
        return self._references() > self._unshared


_loans: deque[_Loan] = deque(maxlen=_MOST_LOANS)
os.register_at_fork(after_in_child=_loans.clear)


def lend(tensors: list[Any]) -> None:
    """Before a collective gets the tensors, and while only the list refers to them."""
    for _ in range(len(_loans)):
        try:
            oldest = _loans.popleft()
        except IndexError:  # another thread is here too
            break
        if oldest.is_out():
            _loans.append(oldest)
    _loans.append(_Loan(tensors))


# Registered on import, so it runs after the groups that close at exit. The traceback of a
# collective that failed can keep its tensors for good.
@atexit.register
def _await_returns() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(loan.is_out() for loan in list(_loans)) and time.monotonic() < deadline:
        time.sleep(0.001)
