from hypothesis import given, settings
from hypothesis import strategies as st

from resumable_sync._producing.replay import Replay

text = st.text("ab😀", max_size=8)


def joined(text):
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


@settings(derandomize=True, database=None, max_examples=1000)
@given(common=text, old_end=text, new_end=text, data=st.data())
def test_the_text_is_the_last_attempts_and_is_replaced_only_if_it_must_be(common, old_end, new_end, data):
    stored, new = common + old_end, common + new_end
    if not stored:
        return
    units = new.replace("😀", "\ud83d\ude00")  # so that a cut can fall inside a character
    cuts = sorted(data.draw(st.lists(st.integers(0, len(units)), max_size=6)))
    chunks = iter([units[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
    replay = Replay(stored)
    outcome = next(filter(None, map(replay.push, chunks)), None) or replay.finish()
    assert outcome.replaces == (not new.startswith(stored))
    assert joined("".join(["" if outcome.replaces else stored, *outcome.chunks, *chunks])) == new
