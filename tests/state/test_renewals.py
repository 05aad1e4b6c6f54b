from collections import Counter

import pytest

from resumable_sync._process.threads import UserThreads


@pytest.mark.parametrize(("sources", "turns"), [(0, 1), (100, 1), (900, 8)])
def test_renewals_share_one_round_trip_unless_there_is_a_crowd(connect, stack, monkeypatch, sources, turns):
    context = connect(lease=16)
    producers = [stack.enter_context(context.writer(str(n)))._producer for n in range(80)]
    with monkeypatch.context() as patch:
        patch.setattr(UserThreads, "count", sources)
        times = Counter(producer.next_renewal(1001.25) for producer in producers)
    assert len(times) == turns
    assert 1001.25 < min(times) <= max(times) <= 1005.25
