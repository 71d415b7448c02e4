"""A pytest plugin that fails every skip but one for lack of a GPU: ``-p tests.forbid_skips``.

CI installs every package that a test can ask for, so there any other skip hides a fault.
"""

import pytest


def judged(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if "GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason}\nHere only a test that needs a GPU may be skipped."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return judged((yield))
