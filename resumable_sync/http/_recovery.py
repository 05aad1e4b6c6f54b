"""A response's `recover=`."""

import copy
from collections.abc import Callable
from typing import Protocol

from .._engine import Engine
from .._errors import BackendUnavailable, LimitExceeded
from .._following.reader import Follower
from .._producing.forms import Source, StreamOptions
from .._redis.keys import Keys
from .._request.surroundings import Surroundings
from .._states import Phase

Recover = Callable[[], object] | bool | None


def checked_recover(recover: object, options: StreamOptions) -> Recover:
    if recover is True and not options.on_end:
        raise ValueError("recover=True only saves, so it needs an on_end")
    if not (
        recover is None or isinstance(recover, bool) or callable(recover)
    ):  # it may be needed several times
        raise TypeError(
            f"recover must be True or a function that makes the source, not {type(recover).__name__}"
        )
    return recover


class Recovering(Protocol):
    """What a response asks of a stream that is lost or unsaved. `Recovery` explains the methods."""

    def at_start(self, follower: Follower) -> bool: ...
    def keep_surroundings(self) -> None: ...
    def at_end(self, follower: Follower, *, lost: bool) -> bool: ...
    def may_get_further(self, *, lost: bool) -> bool: ...


class Recovery:
    """Made in the view, and then used by whichever thread reads the response."""

    def __init__(self, engine: Engine, keys: Keys, source: Source | None, options: StreamOptions) -> None:
        self._engine, self._keys, self._source, self._options = engine, keys, source, options
        self._surroundings: Surroundings | None = None
        self._tried_at: tuple[str, int] | None = None
        self._is_final = False  # the last try found nothing to do, or did all that was left

    def at_start(self, follower: Follower) -> bool:
        """Returns whether the stream needed it, and so must be looked up again."""
        page = follower.page
        if not page or page.phase.live or not (page.phase is Phase.LOST or page.unsaved):
            return False
        self._recover(Surroundings(), lost=page.phase is Phase.LOST, after_view=True)
        return True

    def keep_surroundings(self) -> None:
        """For a recovery after the view has returned. A poll has no need: it comes back, with a new view."""
        self._surroundings = Surroundings()

    def at_end(self, follower: Follower, *, lost: bool) -> bool:
        """As `at_start`. Whether this call or another has taken the stream on, the next look will tell."""
        place = follower.state.text_id, follower.state.offset
        if not self._surroundings or place == self._tried_at:
            return False
        self._tried_at = place
        self._recover(copy.copy(self._surroundings), lost=lost, after_view=False)
        return True

    def may_get_further(self, *, lost: bool) -> bool:
        """Whether another request may find it recovered or saved. A save is not awaited in an outage."""
        can_save = self._options.on_end is not None and not self._engine.store.client.just_back
        return not self._is_final and (lost or can_save)

    def _recover(self, surroundings: Surroundings, *, lost: bool, after_view: bool) -> None:
        launcher, self._is_final = self._engine.launcher, False
        if not launcher.may_recover:
            if lost:  # the client is to ask again
                raise BackendUnavailable(self._keys.stream_id, "this worker cannot recover it now")
            return
        try:
            claimed = launcher.start(
                self._keys, "recover", self._source, self._options, surroundings, after_view=after_view
            )
        except (BackendUnavailable, LimitExceeded):
            if lost:
                raise
            self._is_final = True  # only a save was to be tried, and the ending stands without it
            return
        if isinstance(claimed, Phase):  # another caller's claim may be withdrawn, so it is never final
            self._is_final = not (claimed.live or claimed is Phase.RECOVERED)
        else:
            self._is_final = claimed.claim.ending is not None
