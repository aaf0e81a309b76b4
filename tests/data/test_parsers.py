import csv
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from toolkit import ToolkitError
from toolkit.data.idx import read_idx, write_idx
from toolkit.data.layouts import list_table_images
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import DataSource
from toolkit.records.normalization import Normalization, parse_normalization
from toolkit.records.sizes import MAX_SIDE, format_sizes, get_height_width, parse_sizes

SIDE_STRATEGY = st.integers(1, MAX_SIDE)
allow_shared_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def list_table_entries(path):
    return list_table_images(path, DataSource(path), ignore_progress).entries


@given(st.lists(SIDE_STRATEGY | st.tuples(SIDE_STRATEGY, SIDE_STRATEGY) | st.just("native"), min_size=1, unique=True))
def test_size_lists_round_trip(sizes):
    assert parse_sizes(format_sizes(sizes)) == parse_sizes(sizes) == tuple(sizes)


@given(st.text("0123456789x,- .e\u0663_", max_size=12))
def test_any_size_list_is_valid_or_refused(text):
    with suppress(ToolkitError):
        assert all(1 <= side <= MAX_SIDE for size in parse_sizes(text) for side in get_height_width(size))


@allow_shared_tmp_path
@given(arrays(np.uint8, array_shapes(max_dims=4)), st.sampled_from(["a-ubyte", "a-ubyte.gz"]), st.integers(1, 20))
def test_idx_round_trips_and_detects_truncation(tmp_path, values, name, truncated_bytes):
    write_idx(path := tmp_path / name, values)
    assert np.array_equal(read_idx(path), values)
    path.write_bytes(path.read_bytes()[:-truncated_bytes])
    with pytest.raises(ToolkitError, match="damaged"):
        read_idx(path)


def test_oversized_idx_header_is_refused(tmp_path):
    (path := tmp_path / "a-ubyte").write_bytes(b"\0\0\x08\x03" + struct.pack(">3I", *[2**32 - 1] * 3) + bytes(9))
    with pytest.raises(ToolkitError, match="declares"):
        read_idx(path)


@allow_shared_tmp_path
@given(
    st.lists(st.text("ab,;\"'é猫=", min_size=1, max_size=5), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["", "My photos\n\n"]),
    st.sampled_from([("path", "label"), ("File Name", "Class")]),
)
def test_csv_dialects_are_read(tmp_path, labels, delimiter, encoding, title, header):  # noqa: PLR0917
    # A list of other rows' labels is refused.
    assume(
        not any(
            separator in label and set(label.split(separator)) <= set(labels) for label in labels for separator in ",;"
        )
    )
    with (path := tmp_path / "a.csv").open("w", encoding=encoding, newline="") as stream:
        stream.write(title)
        rows = [(f"in\\{index}.png", label) for index, label in enumerate(labels)]
        csv.writer(stream, delimiter=delimiter).writerows([header, *rows, ("", "")])
    expected = {str(tmp_path / "in" / f"{index}.png"): label for index, label in enumerate(labels)}
    assert {entry.path: entry.label for entry in list_table_entries(path)} == expected


@allow_shared_tmp_path
@given(st.binary(max_size=40))
def test_any_csv_is_read_or_refused(tmp_path, data):
    (path := tmp_path / "a.csv").write_bytes(b"path,label\n" + data)
    with suppress(ToolkitError):
        assert all(entry.label for entry in list_table_entries(path))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("path,label\na.png,cat\nb.png,Cat\n", "line 3.*Use one spelling"),
        ("path,label\na.png,1\nb.png,01\n", "Use one spelling"),
        ("path,label\na.png,1\nb.png,NaN\n", "line 3 has no label"),
        ("path,label\na.png,\n", "line 2 has no label"),
        ("path,label\na.png,cat\na.png,dog\n", "again"),
        ("path,label\na.png,cat,dog\n", "more cells"),
        ("path,label,split\na.png,cat,later\n", "train, val or test"),
        ("path,label,split,group\na.png,cat,train,x\nb.png,cat,test,x\n", "two splits"),
        ('path,label,note\na.png,cat,\nb.png,cat,"odd\nc.png,dog,\n', "line 3 opens a quote"),
        ('path,label\na.png,cat\nb.png,"cat', "line 3 opens a quote"),
        ('path;label;note\na.png;cat;"odd\nb.png;cat;\nc.png;dog;"odd\nd.png;dog;\n', "line 2 opens a quote"),
        ('note,label,path\n"odd,cat,a.png\nodd",dog,b.png\n', "line 2 opens a quote"),
        ('path,label\n"a.png,cat\nb.png",dog\n', "line 2 opens a quote"),
        ('path,label,"note\na.png,cat,5"\nb.png,dog,\n', "line 1 opens a quote"),
        ('"path,label\na.png,cat\n', "line 1 opens a quote"),
        pytest.param('path,label\na.png,"cat\n' + "b.png,dog\n" * 20_000, "line 2 opens a quote", id="long"),
        ("what,ever\n1,2\n", "no path and label"),
    ],
)
def test_ambiguous_csv_is_refused(tmp_path, text, expected_message):
    (path := tmp_path / "a.csv").write_text(text, encoding="utf-8")
    with pytest.raises(ToolkitError, match=expected_message):
        list_table_entries(path)


@pytest.mark.parametrize(
    "text",
    [
        'path,label,note\na.png,cat,"two lines,\nlike b.png, but darker"\n\nb.png,dog,5" wide',
        'note,path,label\n"two\nlines",a.png,cat\n"Big" one,"b.png" ,dog\n',
    ],
)
def test_valid_quotes_keep_every_row(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert [entry.label for entry in list_table_entries(path)] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("cells", "labels"), [(["1", "1.0", "1.0E+01"], ["1", "1", "10"]), (["1.0", "1.5"], ["1.0", "1.5"])]
)
def test_spreadsheet_integer_formats_are_normalized(tmp_path, cells, labels):
    rows = [f"{index}.png,{cell}" for index, cell in enumerate(cells)]
    (path := tmp_path / "a.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    assert [entry.label for entry in list_table_entries(path)] == labels


@pytest.mark.parametrize("value", ["0.5/0.25", "0.5,0.25", "0.5:0.25", (0.5, 0.25), ([0.5], np.array([0.25]))])
def test_normalization_formats_are_parsed(value):
    assert parse_normalization(value) == Normalization((0.5,), (0.25,))


@pytest.mark.parametrize("value", ["cifar", "0.5", "0.5,0.5,0.5", "0.5/0", "nan/1", 3])
def test_invalid_normalization_is_refused(value):
    with pytest.raises(ToolkitError):
        parse_normalization(value)
