import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.doctor.quantities import parameter_count, step_seconds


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
