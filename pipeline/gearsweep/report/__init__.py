"""A sweep as one HTML page that needs no network."""

from gearsweep.report.page import write_report

__all__ = ["write_report"]
