"""Commitments and upfront prices, as sellers word them."""

import pytest

from genbench.core.errors import InputError
from genbench.studies.cost import cost, prices


@pytest.fixture
def read(tmp_path):
    def read(header, cells):
        unit = ("", "") if "unit" in header else (",unit", ",system-hour")
        (path := tmp_path / "prices.csv").write_text(
            f"system,currency,date,{header}{unit[0]}\nbox,USD,2026-12-01,{cells}{unit[1]}\n"
        )
        return prices.read(path)

    return read


def idle_month(offer):
    """The least that a month costs with almost no work."""
    options = cost.options([offer], 8)
    assert not any(option.missing for option in options)
    return round(min(option.for_day(1) for option in options) * 730 / 24)


@pytest.mark.parametrize(
    ("words", "months"),
    [
        *(
            (words, None)
            for words in ("reserved", "Committed use", "Savings Plan", "reserved; billed hourly")
        ),
        *(
            (words, 12)
            for words in ("1yr", "1-Year Reserved", "12 months", "annual", "P1Y", "one year commit")
        ),
        *((words, 36) for words in ("3-year", "3y CUD", "3 yr All Upfront", "3 years paid monthly")),
        ("monthly", 1),
        ("6 mo contract", 6),
    ],
)
@pytest.mark.parametrize("column", ["term", "Commitment", "Pricing model", "notes"])
def test_a_commitment_is_billed_however_idle(read, caplog, column, words, months):
    (offer,) = read(f"price_per_hour,{column}", f"1.80,{words}")
    assert (offer.term_months, idle_month(offer), caplog.text) == (months, 1314, "")


@pytest.mark.parametrize(
    ("header", "cells", "months"),
    [
        ("price,term", "1.80,On-Demand", [0]),
        ("price,term", "1.80,pay as you go (billed monthly)", [0]),
        ("price,notes", "1.80,no commitment needed", [0]),
        ("price,term_months", "1.80,0", [0]),
        ("price,reserved", "1.80,no", [0]),
        ("price,warranty", "1.80,3 years", [0]),
        ("price,reserved", "1.80,yes", [1314]),
        ("price,seller", "1.80,Cloud A (1 year)", [1314]),
        ("price,seller", "1.80,Cloud A reserved", [1314]),
        ("price,Term (months)", "1.80,12", [1314]),
        ("price_per_month", "1314", [1314]),
        ("price,unit", "1314,per node per month", [1314]),
        ("price,unit,count", "164.25,GPU-month,8", [1314]),
        ("Monthly price (USD),price_per_hour", "1000,1.80", [0, 1000]),
        ("price,reserved_price,term", "3,1.80,1yr", [0, 1314]),
        ("On-demand price,1yr price,3 year price per month", "3,1.80,900", [0, 1314, 900]),
        ("upfront,term", "12000,1 year all upfront", [1000]),
        ("price,upfront,term", "1.37,12000,1 year all upfront", [1000]),
        ("price,upfront,LeaseContractLength,PurchaseOption", "1,18000,3yr,Partial Upfront", [1230]),
    ],
)
def test_a_term_is_read_wherever_it_stands(read, header, cells, months):
    assert list(map(idle_month, read(header, cells))) == months


@pytest.mark.parametrize("words", ["spot", "Preemptible", "interruptible"])
def test_a_term_marks_a_spot_price(read, words):
    (offer,) = read("price,term", f"1,{words}")
    assert (offer.is_spot, idle_month(offer)) == (True, 0)


@pytest.mark.parametrize(
    ("header", "cells", "remedy"),
    [
        ("price,term", "1.80,12", "with its unit"),
        ("price,term", "1.80,flexible", "not a term"),
        ("price,term", "1.80,1yr or 3yr", "not a term"),
        ("price,term", "1.80,spot 1 year", "two terms"),
        ("price,notes", "1.80,ask about reserved rates", "`term` column"),
        ("price,upfront", "1.80,5000", "no commitment"),
        ("price,upfront,term", "1.80,5000,reserved", "no length"),
        ("price,term", "1.80,1yr partial upfront", "`upfront_price`"),
        ("price,upfront,term", "1.80,5000,1yr no upfront", "Remove one"),
        ("price,upfront,term", "1.80,5000,1yr all upfront", "both are due"),
        ("price,upfront,term,unit,count", "1.80,5000,1yr,gpu-hour,8", "one accelerator or for all"),
        ("price,price_per_month,term", "1.80,900,1yr", "two prices"),
        ("price_per_hour,unit", "1314,system-month", "an hour or for a month"),
        ("price_per_month", '"1,314"', "thousands or decimals"),
        ("price_per_month", "1.314", "thousands or decimals"),
    ],
)
def test_an_ambiguous_offer_is_refused_with_its_line(read, header, cells, remedy):
    with pytest.raises(InputError, match="line 2") as refusal:
        read(header, cells)
    assert remedy in str(refusal.value)
