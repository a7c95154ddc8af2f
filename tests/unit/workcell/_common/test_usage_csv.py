"""Whatever a model is called, its name stays text in a spreadsheet."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workcell._common.usage_csv import COLUMNS, usage_csv
from workcell.agent import v1 as pb


def read(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


def test_it_has_every_field_and_plain_numbers():
    row = pb.UsageRow(tenant="acme", day="2027-01-31", model="a/b-1.5", tasks=2, cost_usd=2e-05)
    header, cells = read(usage_csv([row]))

    assert set(header) == set(pb.UsageRow.DESCRIPTOR.fields_by_name)
    assert cells[:4] == ["acme", "2027-01-31", "a/b-1.5", "2"]
    assert cells[header.index("cost_usd")] == "0.000020"


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", "007", "1e5", "TRUE", "mar-1", "'a"]
)
def test_a_formula_a_number_or_a_date_gets_an_apostrophe(name):
    _, cells = read(usage_csv([pb.UsageRow(tenant=name, model=name)]))
    assert cells[0] == cells[2] == f"'{name}"


@given(st.text(' a1=+-@,;"\t\r\n\x1b\u2028é', max_size=8), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whichever_separator_is_taken(name, separator):
    text = usage_csv([pb.UsageRow(tenant="acme", model=name)])

    assert [len(line) for line in read(text)] == [len(COLUMNS)] * 2
    assert all(line.isprintable() for line in text.split("\r\n"))
    for line in read(text, delimiter=separator):
        assert not [cell for cell in line if re.match(r"\s*[=+@-]", cell)]
