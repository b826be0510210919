"""Argument types that several commands share."""

import argparse
import re

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def port(text: str) -> int:
    if count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port: those go up to 65535")
    return int(text)


def index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, and up to a million")
    return float(text)


def duration(text: str) -> float:
    """In seconds, from `90`, `90s`, `10m` or `2h`."""
    return seconds(text.removesuffix(text[-1:] * (text[-1:] in _SECONDS))) * _SECONDS.get(text[-1:], 1)


def size(text: str) -> int:
    """In bytes. GB is a power of 1000, and GiB and a bare G are powers of 1024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?B)?", text.strip().upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 80GiB or 500MB")
    return int(float(found[1]) * (1000 if found[3] == "B" else 1024) ** ("KMGT".index(found[2]) + 1))


def rate(text: str) -> float:
    """In bytes a second, from `1600Gbit`, `25 Gbps` or `100Gb/s`."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:(?i:bits?)(?:/s)?|bps|b/s)", text.strip()[:40].replace("g", "G"))
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate in bits, such as 1600Gbit")
    return float(found[1]) * 1000.0 ** ("MGT".index(found[2]) + 2) / 8
