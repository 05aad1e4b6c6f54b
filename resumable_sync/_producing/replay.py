"""The rule for a recovered stream: its text is what the last attempt yielded. No I/O, clock or lock."""

from typing import NamedTuple

from .surrogates import SurrogateJoiner


class Outcome(NamedTuple):
    replaces: bool  # the stored text is not the start of the new one
    chunks: list[str]  # all of the new text if it `replaces`, and else what goes past the stored text


class Replay:
    """Compares what a source yields with the stored text, until it is clear whether that can stay."""

    def __init__(self, stored: str) -> None:
        self._stored = stored
        self._matched = 0
        self._repeats: list[str] = []
        self._surrogates = SurrogateJoiner()  # the stored text has had its halves joined

    def push(self, chunk: str) -> Outcome | None:
        """None while the source only repeats what is stored."""
        pieces = self._surrogates.push(chunk) if chunk else []
        outcome = self._compare(pieces)
        held = self._surrogates.held
        return outcome._replace(chunks=[*outcome.chunks, held]) if outcome and held else outcome

    def finish(self) -> Outcome:
        """The source is done."""
        return self._compare([self._surrogates.held]) or Outcome(True, self._repeats)

    def _compare(self, pieces: list[str]) -> Outcome | None:
        for n, piece in enumerate(pieces):
            left = len(self._stored) - self._matched
            if not self._stored.startswith(piece[:left], self._matched):
                return Outcome(True, [*self._repeats, *pieces[n:]])
            if len(piece) >= left:
                return Outcome(False, [piece[left:], *pieces[n + 1 :]])
            self._matched += len(piece)
            self._repeats.append(piece)
        return None
