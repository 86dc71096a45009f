"""Rates as people read them. Files for programs, and commands that rerun a job, keep the exact values."""

import math


def rounded(rate: float) -> str:
    """Three significant digits, as in 0.000318, 3.18e-05 and 12.5. From 100 on, a whole number such as 1,234."""
    if math.isfinite(rate) and abs(rate) >= 100:
        return f"{rate:,.0f}"
    return f"{rate:.3g}"
