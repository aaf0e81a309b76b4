"""The arguments of `report`."""

from dataclasses import dataclass
from typing import Literal

from toolkit.api.validation import AnyPath, Choice, Flag

PlotFormat = Literal["png", "svg", "pdf"]


@dataclass(kw_only=True)
class ReportArguments:
    output: AnyPath = AnyPath("The HTML file.  [default: report.html]", flags=("-o", "--output"))
    images: Flag = Flag("Add thumbnails of the most confident mistakes. The page then contains your images.")
    plots: AnyPath = AnyPath("Also save each plot in this directory.", metavar="DIRECTORY")
    plot_format: Choice[PlotFormat] = Choice(PlotFormat, "The format of those files.  [default: png]", default="png")
