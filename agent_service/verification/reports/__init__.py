"""Reads what a check's test runners report, and compares two runs test by test."""

from agent_service.journal.test_report import TestReport
from agent_service.verification.reports.comparison import compare, describe
from agent_service.verification.reports.running import run_check

__all__ = ["TestReport", "compare", "describe", "run_check"]
