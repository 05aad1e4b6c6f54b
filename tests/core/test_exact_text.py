import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.sources import Feeder, take

from resumable_sync import Utf16Offset

AWKWARD = ["😀", "\0", "\r\n", "\r", "\ud83d.", "\ude00", "\x1f", "\\", "\\x1f", "é", " ", "\u2028", "\ufeff"]
CONTROL_LOOKALIKES = ["0123456789ab 0 0 ! done", "- 0 0 - ", "@0-0", "\n\n\nDONE_SENTINEL", "running"]
chunk = st.lists(st.sampled_from(AWKWARD + CONTROL_LOOKALIKES) | st.text(max_size=4), max_size=4).map("".join)
ids = map(str, itertools.count())


def units(text):
    return text.encode("utf-16-le", "surrogatepass")


def after(chunks, skip):
    """What is left of the chunks, as the most literal reading of the contract has it."""
    rest = []
    for chunk in chunks:
        rest.append(chunk[skip:])
        skip = max(skip - len(chunk), 0)
    return [chunk for chunk in rest if chunk]


@pytest.mark.parametrize("make_context", ["memory", "redis"], indirect=True)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(chunks=st.lists(chunk, max_size=8), offset=st.integers(0, 40), utf16=st.booleans(), data=st.data())
def test_any_chunks_from_any_offset_across_any_reconnection(here, there, chunks, offset, utf16, data):
    stream_id, source = next(ids), Feeder()
    early = data.draw(st.integers(0, len(chunks)))
    first, witness = here.resumable_stream(stream_id, source), there.resume_existing_stream(stream_id)
    for chunk in chunks[:early]:
        source.send(chunk)
        if chunk:
            assert next(witness) == chunk  # so each is a batch of its own

    one, other = data.draw(st.permutations([here, there]))
    reader = one.resume_existing_stream(stream_id, Utf16Offset(offset) if utf16 else offset)
    source.end(*chunks[early:])
    expected = after([units(chunk) for chunk in chunks], 2 * offset) if utf16 else after(chunks, offset)
    got = take(reader, data.draw(st.integers(0, len(expected))))
    if not utf16:
        assert reader.offset == offset + len("".join(got))
    reader.close()
    got += other.resume_existing_stream(stream_id, after=reader.cursor)

    assert ([units(chunk) for chunk in got] if utf16 else got) == expected
    assert list(first) == list(there.resume_existing_stream(stream_id)) == after(chunks, 0)
