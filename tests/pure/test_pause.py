"""When a paused engine is tried again."""

from datetime import UTC, datetime, timedelta

from cyberined.model.engine import Failure
from cyberined.model.pause import first_to_end, pause_after

START = datetime(2030, 6, 1, tzinfo=UTC)
OVERLOAD = Failure(kind="overload", detail="529")
WEEKLY = Failure(kind="limit", detail="weekly", resets_at=START + timedelta(days=7))


def minutes_of_tries(failure, number, **how):
    """Fail at the start and at each try, and list when the tries come."""
    pause, tries = pause_after("a", failure, None, START, **how), []
    for _ in range(number):
        tries.append((pause.retry_at - START) / timedelta(minutes=1))
        pause = pause_after("a", failure, pause, pause.retry_at, **how)
    return tries


def test_with_no_known_end_the_waits_double_up_to_a_quarter_of_an_hour():
    assert minutes_of_tries(OVERLOAD, 8) == [0.5, 1, 2, 4, 8, 16, 31, 46]


def test_a_limit_is_tried_a_few_times_before_its_end_and_soon_again_if_it_outlasts_that():
    hours = [minutes / 60 for minutes in minutes_of_tries(WEEKLY, 10)]

    assert hours == [1, 2, 4, 8, 16, 32, 64, 128, 168, 168 + 0.5 / 60]


def test_one_workers_limit_does_not_keep_the_others_from_being_tried():
    assert minutes_of_tries(WEEKLY, 8, is_shared=True) == minutes_of_tries(OVERLOAD, 8)


def test_jobs_that_fail_together_do_not_lengthen_the_pause_and_an_old_one_is_forgotten():
    first = pause_after("a", OVERLOAD, None, START)
    tomorrow = START + timedelta(days=1)

    assert pause_after("a", OVERLOAD, first, START) == first
    assert pause_after("a", OVERLOAD, first, tomorrow) == pause_after("a", OVERLOAD, None, tomorrow)


def test_a_job_waits_only_if_all_its_engines_are_paused():
    short, long = (pause_after("a", failure, None, START) for failure in (OVERLOAD, WEEKLY))

    assert [first_to_end(one) for one in ([long, short], [long, None], [])] == [short, None, None]
