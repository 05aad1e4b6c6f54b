"""A batch of chunks, as it is both logged and published: `<text id> <start> <end> <kind> <body>`.

Always valid UTF-8, so that any client can carry it.
"""

BATCH_CHARACTERS = 32 * 1024  # escaped, a character takes at most 11 bytes: 352 KiB a batch

PLAIN = "p"  # the chunks, joined by the separator
ESCAPED = "e"  # the same with Python's backslash escapes, for text with a separator or a lone surrogate
PLAIN_PART = "P"  # as above, but a part of one long chunk, which the next batch continues
ESCAPED_PART = "E"
WHOLE = (PLAIN, ESCAPED)
# Published only:
LENGTH = "#"  # the log reaches `end`
ENDING = "!"  # the body is a phase, `end` the final length, and `start` -1 if `on_end` has not returned
NOTICE = "?"  # to an inbox: an owner stands in place of the text id, and the body is a phase

SEPARATOR = "\x1f"


def encode(text_id: str, start: int, chunks: list[str], part: bool = False) -> tuple[bytes, int, int]:
    """The batch, its end offset, and its length in UTF-16 units."""
    text = "".join(chunks)
    end, units = start + len(text), utf16_length(text)
    if SEPARATOR not in text:
        body = SEPARATOR.join(chunks)
        try:
            return f"{text_id} {start} {end} {PLAIN_PART if part else PLAIN} {body}".encode(), end, units
        except UnicodeEncodeError:
            pass
    body = SEPARATOR.join(chunk.encode("unicode_escape").decode() for chunk in chunks)
    return f"{text_id} {start} {end} {ESCAPED_PART if part else ESCAPED} {body}".encode(), end, units


def announcement(text_id: str, length: int) -> bytes:
    return f"{text_id} {length} {length} {LENGTH} ".encode()


def parse(message: bytes) -> tuple[str, int, int, str, str]:
    text_id, start, end, kind, body = message.decode().split(" ", 4)
    return text_id, int(start), int(end), kind, body


def chunks_of(kind: str, body: str) -> list[str]:
    chunks = body.split(SEPARATOR)
    if kind in (PLAIN, PLAIN_PART):
        return chunks
    return [chunk.encode().decode("unicode_escape") for chunk in chunks]


def utf16_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le", "surrogatepass")) // 2
