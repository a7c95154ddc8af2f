"""Checks that write JUnit XML."""

import pytest

from tests.integration.test_reports.support import changes

SUREFIRE = """<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="com.shop.CartTest">
  <testcase name="adds" classname="com.shop.CartTest">%s</testcase>
  <testcase name="empties" classname="com.shop.CartTest$Nested">
    <system-out><![CDATA[<testcase name="printed"/>]]></system-out>%s
  </testcase>
</testsuite>
"""
SOURCE = "src/test/java/com/shop/CartTest.java"
BUILD = "mkdir -p target && cat report >target/TEST-com.shop.CartTest.xml"
BEFORE = {SOURCE: "", "report": SUREFIRE % ("<failure/>", "")}
SKIPS = {"report": SUREFIRE % ("", "<skipped/>")}
FIXED = ["com.shop.CartTest::adds"]


async def test_a_skipped_test_is_missing(project):
    assert await project.compare(BUILD, BEFORE, SKIPS) == changes(
        fixed=FIXED, missing=["com.shop.CartTest$Nested::empties"], passed_count=1
    )


async def test_a_class_is_traced_to_its_editable_file(project):
    found = await project.compare(BUILD, BEFORE, SKIPS, may_go=SOURCE.__eq__)

    assert found == changes(fixed=FIXED, passed_count=1)


async def test_a_report_from_before_the_check_does_not_count(project):
    found = await project.compare(f"[ -e done ] || {{ {BUILD}; }}", BEFORE, "touch done")

    assert "no test runner reported any" in found.problem


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_report_from_windows_is_read_like_any_other(project, encoding):
    text = ("\n" + SUREFIRE % ("<error/>", "")).replace("\n", "\r\n").lstrip()
    ran = await project.check("cat report >/tmp/out.xml", {"report": text.encode(encoding)})

    assert sorted(ran.outcomes.values()) == ["failed", "passed"]


@pytest.mark.parametrize(
    "text",
    [
        SUREFIRE[:150],
        '<!DOCTYPE a [<!ENTITY a "b">]><testsuite><testcase name="&a;"/></testsuite>',
        "<testsuite>" * 1000 + "</testsuite>" * 1000,
    ],
    ids=["cut off", "entities", "deep"],
)
async def test_a_report_that_cannot_be_read_is_a_problem(project, text):
    ran = await project.check("cat report >out.xml", {"report": text})

    assert "out.xml can't be read" in ran.problem


async def test_a_name_cannot_act_on_a_terminal(project):
    text = '<testsuite name="s"><testcase name="a&#10;&#x9b;2J"/></testsuite>'
    ran = await project.check("cat report >out.xml", {"report": text})

    assert ran.outcomes == {r"s::a\n\x9b2J": "passed"}
