"""Counts and times, as people type and read them."""

import re
from decimal import Decimal

MAX_PARAMETERS = 10**15
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_ ])\d{3}(?:\1\d{3})*(?!\d)")


def parameter_count(text: str) -> int:
    plain = text.strip().lower()
    if grouped := _GROUPED.match(plain):
        plain = grouped[0].replace(grouped[1], "") + plain[grouped.end() :]
    match = re.fullmatch(rf"({_NUMBER}) ?([kmbgt]?)", plain)
    count = Decimal(match[1]).scaleb(_POWERS[match[2]]) if match else Decimal(0)
    if not 1 <= count <= MAX_PARAMETERS or count % 1:
        raise ValueError(
            "--parameters must be a whole number from 1 to 1e15, such as 124M, 1.5B, 1.5e9 or "
            f"124,000,000, not {text!r}"
        )
    return int(count)


def step_seconds(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER}) ?(s|ms|)", text.strip().lower())
    seconds = float(match[1]) / (1000 if match[2] == "ms" else 1) if match else 0.0
    if not 0 < seconds < float("inf"):
        raise ValueError(f"--step-time must be seconds above 0, such as 0.35, not {text!r}")
    return seconds


def show_seconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def show_bandwidth(bits_per_second: float) -> str:
    if bits_per_second < 999.5e6:
        return f"{bits_per_second / 1e6:.3g} Mbit/s"
    return f"{bits_per_second / 1e9:,.2f} Gbit/s"
