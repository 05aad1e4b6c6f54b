import pytest
from chaos.rows import judge_text, run
from support.rows import FRAMEWORKS


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_short_run_leaves_every_row_final_and_whole(framework, postgres):
    problems, endings = run(seed=1, seconds=15, framework=framework, postgres=postgres)
    assert (problems, endings["done"] > 0) == ([], True), endings


def test_the_checker_catches_joined_and_short_texts():
    assert judge_text("a:0 a:1 ", "lost") is None
    assert judge_text("a:0 b:1 ", "lost")
    assert judge_text("a:0 a:1 ", "done")
