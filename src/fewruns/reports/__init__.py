"""Rendering of results as text, figures and HTML, and progress bars."""

from fewruns.reports.content import Chart
from fewruns.reports.progress import show_progress, track_progress
from fewruns.reports.report import Report, Reportable

__all__ = ["Chart", "Report", "Reportable", "show_progress", "track_progress"]
