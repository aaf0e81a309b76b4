"""Plot output. It is separate from `common`, which timed processes import and which must not load matplotlib."""

from toolkit import files
from toolkit.reporting import plots


def write_plot(args, name, create_figure, records):
    """Write `create_figure(records)` to `name`.png in the --results directory."""
    with plots.apply_style():
        files.write_bytes(args.results / f"{name}.png", plots.render_figure(create_figure(records), "png"))
