from pathlib import Path

import pytest

from toolkit.api.arguments.common import PreprocessingArguments
from toolkit.data.label_files import read_label_file
from toolkit.errors import ToolkitError

NAMES = ("sky blue", "grün", "red")


def read_text(text, name="labels.txt"):
    Path(name).write_bytes(text.encode())
    return read_label_file(Path(name))


@pytest.mark.parametrize(
    "text",
    [
        "sky blue\ngrün\nred",
        "\ufeff0 sky blue\r\n1 grün\r\n\r\n2 red \r\n",
        "2 red\n0 sky blue\n1 grün",
        "0: sky blue\n1: grün\n2: red",
        "0:sky blue\n1:grün\n2:red",
        "1\tsky blue\n2\tgrün\n3\tred",
        "1. sky blue\n2. grün\n3. red",
        'id,name\n0,"sky blue"\n1,grün\n2,red',
        '["sky blue", "gr\\u00fcn", "red"]',
        '{"2": "red", "0": "sky blue", "1": "grün"}',
        '{"red": 2, "grün": 1, "sky blue": 0}',
        '{"0": ["n01", "sky blue"], "1": ["n02", "grün"], "2": ["n03", "red"]}',
        '{"model_type": "vit", "id2label": {"0": "sky blue", "1": "grün", "2": "red"}}',
        '{"classes": ["sky blue", "grün", "red"]}',
        "{0: 'sky blue',\n 1: 'grün',\n 2: 'red'}",
    ],
)
def test_each_format_gives_the_names_in_output_order(text):
    assert read_text(text) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "sky blue\ngrün\nred",
        '"name";"id"\n"red";"2"\n"sky blue";"0"\n"grün";"1"\n;',
        "Classes,,,\nid,synset,name,\n0.0,n1,sky blue,\n1.0,n2,grün,\n2.0,n3,red,",
    ],
)
def test_table_gives_the_names_in_index_order(text):
    assert read_text(text, "labels.csv") == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2"),
        ("1 star", "2 stars", "3 stars"),
        ("0 stars", "1 star", "2 stars"),
        ("0 mm gap", "5 mm crack", "10 mm hole"),
        ("0-9", "1-5"),
        ("0.5", "1.5"),
        ("0,5", "1,5", "2,5"),
        ("1:1", "4:3", "16:9"),
        ("[red]", "[blue]"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
    ],
)
def test_numbers_and_brackets_in_names_are_kept(names):
    assert read_text("\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("0: a\n2: b", "l.txt", "no class with the index 1"),
        ('{"a": 0, "b": 0}', "l.json", "repeats the index 0"),
        ('["a", "b"', "l.json", "not a JSON list"),
        ('[{"id": 0}]', "l.json", "must hold a list of class names"),
        ("0,a,x\n1,b,y", "l.csv", "one complete column of class names"),
        ("\n", "l.txt", "no class names"),
    ],
)
def test_invalid_file_is_rejected(text, name, message):
    with pytest.raises(ToolkitError, match=message):
        read_text(text, name)


@pytest.mark.parametrize("path_type", [str, Path])
def test_python_keyword_takes_a_label_file(path_type):
    Path("labels.json").write_text('["b", "a"]', encoding="utf-8")
    assert PreprocessingArguments(classes=path_type("labels.json")).classes == ("b", "a")
