"""What a request asks for: where to start, and whether to poll."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from .._following.positions import Position, Utf16Offset, position_of
from .._options import count
from .._states import StreamState
from ._formats import END_MARK, EVENTS_MARK, PROVISIONAL

_PARAMETERS = ("lastEventId", "resumeAt", "textId", "poll", "describe", "resumable")
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Start(NamedTuple):
    position: Position = Position()
    from_event: bool = False  # the position is an event's id, so the client understands `reset`
    after_end: bool = False
    given: bool = True  # the request names a position, be it 0
    told: StreamState | None = None  # with `after_end`: that ending, if it may yet change
    event_id: str = ""  # as the client has sent it, in lower case
    events: int = 0  # how many rendered events after the position the client has

    @property
    def last_event_id(self) -> str:
        """Without the marks of an ending."""
        suffix = f"{EVENTS_MARK}{self.events}" if self.events else ""
        return self.position.cursor + suffix if self.from_event else ""

    @property
    def resumes(self) -> bool:
        return self.from_event or self.position != Position()


def parameters_of(environ: Mapping[str, Any]) -> dict[str, str]:
    query = environ.get("QUERY_STRING", "")
    found = parse_qs(query) if any(name in query for name in _PARAMETERS) else {}
    return {name: found[name][-1].strip() if name in found else "" for name in _PARAMETERS}


def asks_to_poll(parameters: Mapping[str, str]) -> bool:
    if (value := parameters["poll"].lower()) not in _YES + _NO:
        raise ValueError("poll must be 1 or 0.")
    return value in _YES


def start_of(
    environ: Mapping[str, Any], parameters: Mapping[str, str], *, countable: bool, rendered: bool
) -> Start:
    """Raises a ValueError that is fit to show to the client: it repeats nothing of the request."""
    from_query, resume_at, text_id = parameters["lastEventId"], parameters["resumeAt"], parameters["textId"]

    if event_id := environ.get("HTTP_LAST_EVENT_ID", "").strip() or from_query:
        cursor = event_id.lower().removesuffix(END_MARK)
        told = next((state for state in PROVISIONAL if cursor.endswith(f".{state}")), None)
        place, _, events = cursor.partition(EVENTS_MARK) if rendered else (cursor, "", "")
        try:
            position = position_of(0, place.removesuffix(f".{told}") if told else place)
            counted = count("events", events or 0, least=0)
        except ValueError:
            raise ValueError("The last event id is not one that this server sent.") from None
        return Start(
            position,
            from_event=True,
            after_end=len(cursor) < len(event_id),
            told=told,
            event_id=event_id.lower(),
            events=counted,
        )

    try:
        offset = Utf16Offset(count("resumeAt", resume_at or 0, least=0))
    except ValueError:
        raise ValueError("resumeAt must be a whole number, 0 or more.") from None
    if resume_at and rendered:
        raise ValueError("resumeAt cannot count rendered text; send Last-Event-ID instead.")
    if offset.units and not countable:
        raise ValueError("resumeAt is for the raw and json formats; send Last-Event-ID instead.")
    if text_id and countable:
        try:
            return Start(position_of(0, f"{text_id}.0.{offset.units}"))
        except ValueError:
            raise ValueError("textId is not one that this server sent.") from None
    return Start(position_of(offset), given=bool(resume_at))
