import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image
from support import run_cli

from toolkit.records.results import read_result
from toolkit.reporting import plots
from toolkit.reporting.table import Table


def test_report_writes_a_self_contained_page_and_plot_files(runs_directory, tmp_path):
    run_cli("report", "-o", "r.html", "--plots", "plots")
    plot_names = {path.stem for path in tmp_path.glob("plots/*.png")}
    assert {"accuracy-by-size", "latency-by-size", "frontier", "latency-distributions", "training-curves"} < plot_names
    assert {"per-class-spp-sample", "confusion-spp-sample"} < plot_names
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("<img") == len(plot_names)
    assert "instruction sets" in page or "processor" in page
    assert not re.search(r"https?:|<script|pytest", re.sub(r'"data:[^"]*"', "", page))


def test_names_are_escaped_in_the_page_and_plots(photo_directory, tmp_path):
    run_cli("report", "[b]p", "bench.json")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "&lt;b&gt;x é猫$a$" in page
    svg_roots = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]*)"', page)]
    assert "<b>x é猫$a$" in {text for svg_root in svg_roots for text in svg_root.itertext()}
    assert str(tmp_path.parent) not in page + (tmp_path / "bench.json").read_text(encoding="utf-8")


def test_balanced_accuracy_is_plotted_with_its_interval(photo_workflow):
    result = read_result(photo_workflow[0] / "bench.json")
    (axes,) = plots.plot_accuracy_by_size(result.rows, result.data).axes
    (_, low), (_, high) = axes.containers[0].lines[2][0].get_segments()[0]
    assert low < result.rows[0].balanced_accuracy - 0.1 < high


def test_markdown_escapes_names():
    assert r"| \<b\>a\|b\* |" in Table("", ["name"], [["<b>a|b*"]]).to_markdown()


@pytest.mark.system
def test_page_renders_in_chromium(photo_directory, tmp_path):
    run_cli("report")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    offline_flags = (
        "--disable-gpu --disable-quic --no-first-run "
        + "--disable-background-networking --disable-component-update --disable-sync"
    )
    command = [
        shutil.which("chromium"),
        "--headless",
        *offline_flags.split(),
        *(["--no-sandbox"] if is_root else []),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    url = Path("report.html").resolve().as_uri()
    document = subprocess.run([*command, "--dump-dom", url], capture_output=True, check=True, encoding="utf-8").stdout
    assert "<td>&lt;b&gt;x é猫$a$</td>" in document
    subprocess.run([*command, "--screenshot=page.png", "--window-size=1280,900", url], capture_output=True, check=True)
    with Image.open("page.png") as screenshot:
        colors = {color for _, color in screenshot.convert("RGB").getcolors(1 << 20)}
    assert (0xD5, 0x5E, 0x00) in colors  # the second series, which only a rendered plot has
