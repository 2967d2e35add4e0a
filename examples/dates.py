"""Writes pairs of a date in words and in digits, for experiments/pairs.py.

python examples/dates.py dates.csv
"""

import calendar
import csv
import datetime
import random
import sys

ONES = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen"]
TEENS += ["fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
NUMBERS = ["hundred", *ONES, *TEENS]
NUMBERS += [f"{ten} {one}".strip() for ten in TENS for one in ["", *ONES]]


def in_words(date: datetime.date) -> str:
    """Such as "May twenty one, nineteen oh five"."""
    century, year = divmod(date.year, 100)
    spoken = f"{NUMBERS[century]} {'oh ' * (0 < year < 10)}{NUMBERS[year]}"
    return f"{calendar.month_name[date.month]} {NUMBERS[date.day]}, {spoken}"


if __name__ == "__main__":
    first, last = datetime.date(1700, 1, 1), datetime.date(1999, 12, 31)
    days = random.Random(0).sample(range(first.toordinal(), last.toordinal() + 1), 20_000)
    with open(sys.argv[1], "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["source", "target"])
        writer.writerows((in_words(d), d.isoformat()) for d in map(datetime.date.fromordinal, days))
