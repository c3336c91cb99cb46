import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.doctor.quantities import (
    bits_per_second,
    latency_seconds,
    parameter_count,
    show_number,
    step_seconds,
)


@pytest.mark.parametrize(
    "text",
    ["124M", "124m", " 124 M ", "0.124B", ".124G", "1.24e8", "1.24E+08", "124,000k", "124 000 000"],
)
def test_a_count_is_read_as_people_type_it(text):
    assert parameter_count(text) == 124_000_000


@given(st.integers(1, 10**15), st.sampled_from(["d", ",", "_"]))
def test_any_count_survives_being_written_out(count, style):
    assert parameter_count(format(count, style)) == count


@pytest.mark.parametrize(
    "text",
    ["", "0", "-5M", "1.5", "1,5B", "0,125B", "1,2345", "124.000.000", "124MB", "1e999", "nan"],
)
def test_a_count_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="--parameters must be"):
        parameter_count(text)


@pytest.mark.parametrize("text", ["0.35", ".35", "0.35s", "350 ms", "3.5e-1"])
def test_a_step_time_is_read_in_seconds(text):
    assert step_seconds(text) == pytest.approx(0.35)


@pytest.mark.parametrize("text", ["", "0", "-1", "0,35", "inf", "nan", "1e999", "2m"])
def test_a_bad_step_time_is_refused(text):
    with pytest.raises(ValueError, match="--step-time must be"):
        step_seconds(text)


@pytest.mark.parametrize("text", ["20ms", "20 MS", "0.02s", "20000us", "2e4 µs", "0.02 seconds"])
def test_a_latency_is_read_in_seconds(text):
    assert latency_seconds(text) == pytest.approx(0.02)


def test_only_a_latency_of_zero_needs_no_unit():
    assert latency_seconds("0") == 0
    with pytest.raises(ValueError, match="seconds or milliseconds"):
        latency_seconds("20")


@pytest.mark.parametrize(
    "text",
    [
        *("50Mbit", "50 mbit/s", "50MBit", "50Mbps", "50mbps", "50Mb/s", "50 Mbits/sec"),
        *("50 megabits", "0.05Gbit", "50000kbit", "5e7bps", "6.25Mbyte/s", "5.960464MiB/s"),
    ],
)
def test_a_bandwidth_is_read_in_bits_per_second(text):
    assert bits_per_second(text) == pytest.approx(50e6)


@pytest.mark.parametrize("text", ["50MB", "50Mb", "50MB/s", "50mb/s", "50MBps", "1G", "50"])
def test_a_bandwidth_that_could_be_bits_or_bytes_is_refused(text):
    with pytest.raises(ValueError, match="bits or bytes"):
        bits_per_second(text)


@pytest.mark.parametrize("text", ["", "0Mbit", "-5Mbit", "1,5Gbit", "fast", "5ms", "1e999bit"])
def test_a_bad_bandwidth_is_refused(text):
    with pytest.raises(ValueError, match="--bandwidth must be"):
        bits_per_second(text)


def test_numbers_are_shown_with_three_digits_and_no_exponent():
    shown = [show_number(value) for value in (0.0000123, 1, 99.96, 12345.6)]
    assert shown == ["0.0000123", "1.00", "100", "12,346"]
