"""Mends characters that a source has cut between their two UTF-16 halves. No I/O or lock."""

import re

_HALF = re.compile("[\ud800-\udfff]")


class SurrogateJoiner:
    """A chunk that ends in a first half is held until the next chunk shows whether it has the second."""

    __slots__ = ("held",)

    def __init__(self, held: str = "") -> None:
        self.held = held

    def push(self, chunk: str) -> list[str]:
        """The chunks that are now ready."""
        ready, self.held = [self.held] if self.held else [], ""
        if not _HALF.search(chunk):
            return [*ready, chunk]
        if ready and "\udc00" <= chunk[0] <= "\udfff":
            ready, chunk = [_joined(ready[0] + chunk[0])], chunk[1:]
        if chunk and "\ud800" <= chunk[-1] <= "\udbff":
            self.held = _joined(chunk)
        elif chunk:
            ready.append(_joined(chunk))
        return ready


has_half = _HALF.search


def storable(text: str) -> str:
    """With U+FFFD for each lone half, which UTF-8 cannot hold, and each NUL, which PostgreSQL refuses."""
    text = text.replace("\0", "\ufffd")
    return text if text.isascii() else _HALF.sub("\ufffd", text)


def _joined(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
