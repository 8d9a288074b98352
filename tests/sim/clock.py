"""An event loop on virtual time: waiting costs nothing, and the order of events repeats."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        # The extra nanosecond moves time on where a timeout is too small for a float to show.
        self.now += timeout and timeout + 1e-9
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual = _Selector()
        super().__init__(self._virtual)

    def time(self):
        return self._virtual.now
