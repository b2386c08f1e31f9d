"""Marks the code that Ogive compiles, so that its disk cache can leave out the user's."""

import threading


class _CompilationScope(threading.local):
    """A reentrant context. It is entered at every compiled call, so it avoids a generator."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


OGIVE_CODE = _CompilationScope()
"""Whatever the current thread compiles inside `with OGIVE_CODE` is Ogive's."""
