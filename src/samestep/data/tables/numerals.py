"""Numbers as people type them: with a decimal point or comma, with thousands set apart, or with a currency's sign."""

import math
import re

# The whole part, with the sign between its thousands; the decimals, after their mark; the exponent.
NUMERAL = r"([-+]?(?:\d*|[1-9]\d{0,2}([%s '])\d{3}(?:\2\d{3})*))(?:[%s](\d*))?([eE][-+]?\d+)?"
NUMERALS = {"point": re.compile(NUMERAL % (",", ".")), "comma": re.compile(NUMERAL % (".", ","))}
PLAIN_SIGNS = str.maketrans("\u2212\u2013\xa0\u2009\u202f\u2019", "--   '")
CURRENCY = re.compile("[$\xa2-\xa5\u20a0-\u20c0]")
BESIDE_A_NUMBER = re.compile(rf"(?<![\d.,]){CURRENCY.pattern} ?| ?{CURRENCY.pattern}$")


def readings(text: str) -> dict[str, float]:
    """The number under each decimal mark that fits. 1.200 has two readings, and 12 the same one twice."""
    text, found = BESIDE_A_NUMBER.sub("", text.translate(PLAIN_SIGNS).strip()), {}
    for name, numeral in NUMERALS.items():
        if parts := numeral.fullmatch(text):
            whole, between, decimals, exponent = parts.groups("")
            if (decimals or whole.lstrip("+-")) and not (between and exponent):
                found[name] = float(f"{whole.replace(between, '')}.{decimals}{exponent}")
    return {name: number for name, number in found.items() if math.isfinite(number)}


def currency_of(text: str) -> str:
    return "".join(CURRENCY.findall(text))
