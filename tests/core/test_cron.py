from datetime import datetime
from itertools import islice

import pytest

from outlast import UsageError
from outlast.core.cron import Cron


def to_unix_time(text):
    return datetime.fromisoformat(text).timestamp()


def list_ticks(expression, after, count):
    cron = Cron(expression, "Europe/Berlin")
    ticks = islice(cron.iterate_ticks(to_unix_time(after)), count)
    return [f"{datetime.fromtimestamp(tick, cron.zone):%d %H:%M:%S%z}" for tick in ticks]


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
def test_a_fixed_time_occurs_once_on_both_daylight_saving_changes(expression):
    spring = list_ticks(expression, "2027-03-27T12:00+01:00", 2)
    assert spring == ["28 03:00:00+0200", "29 02:30:00+0200"]
    autumn = list_ticks(expression, "2027-10-30T12:00+02:00", 2)
    assert autumn == ["31 02:30:00+0200", "01 02:30:00+0100"]
    assert list_ticks(expression, "2027-10-31T02:10+01:00", 1) == ["01 02:30:00+0100"]


def test_an_hourly_expression_follows_elapsed_time_across_both_changes():
    spring = list_ticks("15 * * * *", "2027-03-28T01:00+01:00", 2)
    assert spring == ["28 01:15:00+0100", "28 03:15:00+0200"]
    autumn = list_ticks("15 * * * *", "2027-10-31T02:00+02:00", 3)
    assert autumn == ["31 02:15:00+0200", "31 02:15:00+0100", "31 03:15:00+0100"]


def test_the_first_of_six_fields_is_the_second():
    ticks = list_ticks("*/20 * * * * *", "2027-01-04T10:00:20+01:00", 3)
    assert ticks == ["04 10:00:40+0100", "04 10:01:00+0100", "04 10:01:20+0100"]


def test_a_macro_stands_for_its_fields():
    assert list_ticks("@daily", "2027-01-04T10:00+01:00", 1) == ["05 00:00:00+0100"]


def test_the_latest_tick_is_found_without_visiting_a_year_of_ticks(monkeypatch):
    cron = Cron("* * * * * *", "UTC")
    start_times = []
    iterate_ticks = cron.iterate_ticks
    monkeypatch.setattr(
        cron, "iterate_ticks", lambda at: start_times.append(at) or iterate_ticks(at)
    )
    now = to_unix_time("2027-01-01T00:00:07.5Z")
    assert cron.find_latest_tick(to_unix_time("2026-01-01T00:00Z"), now) == now - 0.5
    assert start_times == [now - 1]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("* * *", "wrong number of fields"),
        ("", "wrong number of fields"),
        ("61 * * * *", "bad minute"),
        ("0 0 30 2 *", "bad day-of-month"),
        ("0 0 */20 2 MON#2", "no date matches"),
        (5, "not a str"),
    ],
)
def test_an_invalid_expression_is_named_with_its_cause(expression, cause):
    with pytest.raises(UsageError, match=cause) as error:
        Cron(expression, "UTC")
    assert repr(expression) in str(error.value)


@pytest.mark.parametrize("timezone", ["Mars/Olympus", "", "Europe", "../passwd", None])
def test_an_invalid_time_zone_is_named(timezone):
    with pytest.raises(UsageError, match=f"Unknown timezone {timezone!r}"):
        Cron("* * * * *", timezone)
