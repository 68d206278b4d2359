"""The base class that gives results their text, figure and HTML output."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fewruns.atomic import write_atomically
from fewruns.errors import InputError
from fewruns.external_types import MatplotlibFigure
from fewruns.reports.content import ReportContent
from fewruns.reports.text import format_report


class Reportable(ABC):
    """A result that can be printed, plotted and exported as HTML.

    Subclasses implement `report`. A dataclass must set ``repr=False`` to inherit the text output.
    """

    @abstractmethod
    def report(self) -> Report:
        """Build the report. `repr` calls this, so expensive computation belongs in a chart function.

        Returns
        -------
        Report
            The summary, notes, tables and charts.
        """

    def __repr__(self) -> str:
        return format_report(self.report())

    def plot(self, *charts: str) -> MatplotlibFigure:
        """Draw the report's charts on one figure.

        Parameters
        ----------
        *charts : str
            Case-insensitive substrings of the titles of the charts to draw. The default is every chart.

        Returns
        -------
        matplotlib.figure.Figure
            A pyplot figure with one subplot per chart.

        Raises
        ------
        InputError
            If no chart matches.
        """
        from fewruns.reports.figures import draw_chart_grid

        available_charts = self.report().charts
        if not available_charts:
            raise InputError(f"This {type(self).__name__} has no charts.")
        selected_charts = {
            title: chart
            for title, chart in available_charts.items()
            if not charts or any(substring.casefold() in title.casefold() for substring in charts)
        }
        if not selected_charts:
            raise InputError(
                f"No chart title contains {' or '.join(map(repr, charts))}.",
                f"The titles are: {'; '.join(available_charts)}.",
            )
        return draw_chart_grid(selected_charts)

    def to_html(self, path: str | os.PathLike[str] | None = None, *, include_users: bool = False) -> str:
        """Render the report as one self-contained HTML page.

        Parameters
        ----------
        path : str or path-like, optional
            A file to write the page to. Any file there but an unmodified report is kept as backup-N.NAME.
        include_users : bool, default False
            Whether to include the tables of results for individual users, and user ids in charts.

        Returns
        -------
        str
            The HTML, with the charts embedded as PNG images.
        """
        from fewruns.reports.html import render_page

        html = render_page(self.report(), include_users)
        if path is not None:
            with write_atomically(path, kind="report") as temporary_path:
                temporary_path.write_text(html, encoding="utf-8")
        return html

    def _repr_html_(self) -> str:
        from fewruns.reports.html import render_fragment

        return render_fragment(self.report())


@dataclass(frozen=True, repr=False)
class Report(ReportContent, Reportable):
    """A summary, notes, tables and charts that can be printed, plotted and exported as HTML.

    Parameters
    ----------
    title : str
        One line, such as "Plan of 400 runs".
    summary : mapping of str to object, optional
        Summary statistics by name. Numbers are rounded for display.
    notes : sequence of str, optional
        Warnings and caveats, one or more sentences each.
    tables : mapping of str to pandas.DataFrame, optional
        Tables by title. An index is shown if it has a name, and long tables are truncated.
    charts : mapping of str to callable, optional
        By title, functions that draw on a `matplotlib.axes.Axes`. A notebook displays the first.
    printed_tables : sequence of str, optional
        The titles of the tables that the text output includes.
    personal_tables : sequence of str, optional
        The titles of the tables with results for individual users, which `to_html` omits by default.

    Examples
    --------
    >>> from fewruns.reports import Report
    >>> Report("Pilot", {"runs": 1280, "RMSE": 0.123456})
    Pilot
      runs  1,280
      RMSE  0.1235
    """

    def report(self) -> Report:
        """Implement `Reportable.report`.

        Returns
        -------
        Report
            This object.
        """
        return self
