"""A pytest plugin that prints each traceback at once, so that it survives a kill of the process."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


pytest_collectreport = pytest_runtest_logreport
