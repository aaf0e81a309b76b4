import re
import runpy
import shlex
import shutil

import click
import pytest
from support import REPOSITORY_ROOT, create_color_image, write_class_directories

from toolkit.commands import cli

PAGES = sorted(
    [
        REPOSITORY_ROOT / "README.md",
        REPOSITORY_ROOT / "CONTRIBUTING.md",
        REPOSITORY_ROOT / "trained/README.md",
        *REPOSITORY_ROOT.glob("docs/*.md"),
    ]
)


def read_page(page):
    return page.read_text(encoding="utf-8")


def test_command_reference_matches_help_output():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts/write_commands.py"))
    actual_sections = read_page(script["PAGE_PATH"]).split("## ")
    expected_sections = script["render_page"]().split("## ")
    for actual, expected in zip(actual_sections, expected_sections, strict=True):
        assert actual.split() == expected.split()


def test_documented_commands_parse():
    lines = re.findall(r"^    (?:torchrun .* -m )?toolkit (.*)", "".join(map(read_page, PAGES)), re.M)
    assert len(lines) > 15
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        command = cli.commands[name]
        command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_python_examples_run(runs_directory, tmp_path, capsys):
    shutil.copy(runs_directory / "spp-sample/model.fp32.onnx", tmp_path)
    write_class_directories(tmp_path / "photos", {"red": 1})
    create_color_image((90, 90, 90)).save("shoe.png")
    for page in PAGES:
        for example in re.findall(r"```python\n(.*?)```", read_page(page), re.S):
            exec(example, {})
    assert (tmp_path / "mine.onnx").is_file()
    assert "0.png" in capsys.readouterr().out
