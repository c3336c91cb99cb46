"""Counts, times and bandwidths, as people type and read them."""

import math
import re
from decimal import Decimal

MAX_COUNT = 10**15
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_ ])\d{3}(?:\1\d{3})*(?!\d)")
_SECONDS = {"(?:u|µ|μ)s(?:ec)?": 1e-6, "ms(?:ec)?": 1e-3, "s|secs?|seconds?": 1.0, "min": 60.0}
# The bits in a unit. Case counts only where it is all that tells bits from bytes.
_RATES = {
    r"(?i:[kmgt]?(?:ilo|ega|iga|era)?bits?(?:/s|/sec|ps)?)|(?i:[kmgt]?)bps|[kKMGT]b/s|GbE": 1.0,
    r"(?i:[kmgt]?(?:ilo|ega|iga|era)?bytes?(?:/s|/sec)?)|[KMGT]iB/s": 8.0,
}


def parameter_count(text: str) -> int:
    return _count("--parameters", text, "124M, 1.5B, 1.5e9 or 124,000,000")


def step_count(text: str) -> int:
    return _count("--steps", text, "10000, 10k or 1e4")


def step_seconds(text: str) -> float:
    number, unit = _number_and_unit(text)
    if not 0 < (seconds := number * _seconds_in(unit or "s")) < math.inf:
        raise ValueError(f"--step-time must be a time above 0, such as 1.5s or 350ms, not {text!r}")
    return seconds


def latency_seconds(text: str) -> float:
    number, unit = _number_and_unit(text)
    if number > 0 and not unit:
        raise ValueError(
            f"--latency {text!r} has no unit, so it could be seconds or milliseconds; add ms or s"
        )
    if not 0 <= (seconds := number * _seconds_in(unit or "s")) < math.inf:
        raise ValueError(f"--latency must be a round trip's time, such as 20ms, not {text!r}")
    return seconds


def bits_per_second(text: str) -> float:
    number, unit = _number_and_unit(text)
    bits = _look_up(unit, _RATES)
    if number > 0 and math.isnan(bits) and re.fullmatch("(?i)[kmgt]?(b|b/s|b/sec|bps)?", unit):
        raise ValueError(
            f"--bandwidth {text!r} could mean bits or bytes, which differ eightfold; spell the "
            "unit out, as in 50Mbit or 6Mbyte/s"
        )
    power = 0 if unit[:1] in "bB" else _POWERS.get(unit[0].lower(), 0)
    scale = 1024 ** (power // 3) if unit.endswith("iB/s") else 10**power
    if not 1 <= (rate := float(number * bits * scale)) < math.inf:
        raise ValueError(
            f"--bandwidth must be a rate above 0, such as 50Mbit, 1Gbps or 6Mbyte/s, not {text!r}"
        )
    return rate


def show_number(value: float) -> str:
    """Three digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{Decimal(f'{value:#.3g}'):f}"


def show_seconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def show_bandwidth(bits_per_second: float) -> str:
    if bits_per_second < 999.5e6:
        return f"{bits_per_second / 1e6:.3g} Mbit/s"
    return f"{bits_per_second / 1e9:,.2f} Gbit/s"


def _count(flag: str, text: str, examples: str) -> int:
    plain = text.strip().lower()
    if grouped := _GROUPED.match(plain):
        plain = grouped[0].replace(grouped[1], "") + plain[grouped.end() :]
    match = re.fullmatch(rf"({_NUMBER}) ?([kmbgt]?)", plain)
    count = Decimal(match[1]).scaleb(_POWERS[match[2]]) if match else Decimal(0)
    if not 1 <= count <= MAX_COUNT or count % 1:
        raise ValueError(
            f"{flag} must be a whole number from 1 to 1e15, such as {examples}, not {text!r}"
        )
    return int(count)


def _number_and_unit(text: str) -> tuple[float, str]:
    """NaN, here and below, is what cannot be read. It fails every check of a range."""
    match = re.fullmatch(rf"({_NUMBER}) ?(\D*)", text.strip(), re.IGNORECASE)
    return (float(match[1]), match[2]) if match else (math.nan, "")


def _seconds_in(unit: str) -> float:
    return _look_up(unit.lower(), _SECONDS)


def _look_up(unit: str, units: dict[str, float]) -> float:
    return next((size for pattern, size in units.items() if re.fullmatch(pattern, unit)), math.nan)
