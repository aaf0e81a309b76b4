"""The types of option. Each parses its command-line text, and validates values from there and from Python alike."""

import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from toolkit.api.options import Option
from toolkit.errors import ToolkitError
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.extra_outputs import EXTRA_OUTPUTS, RequiredRecall
from toolkit.records.normalization import Normalization, parse_normalization, parse_numbers
from toolkit.records.sizes import Size, parse_size, parse_sizes, split_comma_list

if TYPE_CHECKING:
    from toolkit.records.runs import Run

StrPath = str | os.PathLike[str]
type ModelName = StrPath | Run  # the results of `export` and `tune` are path-like
MAX_INTEGER = 2**32 - 1


def _parse_number(text: str, number_type: type[int] | type[float]) -> Any:
    try:
        return number_type(text)
    except ValueError:
        raise ToolkitError(f"{text!r} is not {'an integer' if number_type is int else 'a number'}.") from None


def _validate_integer(value: object, minimum: int = 1, maximum: int = MAX_INTEGER) -> int:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise ToolkitError(f"{value!r} is not an integer from {minimum} to {maximum}.")
    return int(value)


class Text(Option[str | None, str | None]):
    metavar = "NAME"


class DatasetSource(Option[DataSourceLike | None, DataSourceLike | None]):
    """Validated together with the column names, by `create_data_source`."""

    metavar = "NAME|PATH"


class Location(Option[StrPath | None, StrPath | None]):
    """A path that keeps its spelling, since `./sample` is a directory and `sample` a built-in data set."""

    metavar = "DIRECTORY"


class ModelReference(Option[ModelName | None, ModelName | None]):
    """Validated when it is looked up, by `resolve_model`."""

    metavar = "MODEL"


class Flag(Option[bool | None, bool]):
    def __init__(self, help: str | None = None) -> None:
        super().__init__(help, default=False)


class OptionalFlag(Option[bool | None, bool | None]):
    """`--name/--no-name`, which is None when neither is passed."""


class Resume(Option[ModelName | bool, ModelName | bool]):
    """What to resume, or True for the newest. On the command line, the flag without a value means True."""

    def parse(self, text: str) -> str | bool:
        return text or True


class Choice[Value](Option[Value | None, Value]):
    """One of the values of the `Literal` type `literal`."""

    def __init__(self, literal: object, help: str, *, default: Value | None = None) -> None:
        self.choices = get_args(literal)
        super().__init__(help, metavar=f"[{'|'.join(map(str, self.choices))}]", default=default)

    def parse(self, text: str) -> object:
        return {str(choice): choice for choice in self.choices}.get(text.lower(), text)

    def validate(self, value: Any) -> Value:
        if value not in self.choices:
            raise ToolkitError(f"{value!r} is not valid. Choose from {', '.join(map(str, self.choices))}.")
        return value


class Integer(Option[int | None, int | None]):
    metavar = "N"

    def __init__(self, help: str, *, minimum: int = 1, maximum: int = MAX_INTEGER, **settings: Any) -> None:
        super().__init__(help, **settings)
        self.minimum = minimum
        self.maximum = maximum

    def parse(self, text: str) -> int:
        return _parse_number(text, int)

    def validate(self, value: object) -> int:
        return _validate_integer(value, self.minimum, self.maximum)


class IntegerList(Option[int | Iterable[int] | None, tuple[int, ...]]):
    """Positive integers, in order and without duplicates."""

    metavar = "NUMBERS"
    unset_value = ()

    def parse(self, text: str) -> list[int]:
        return [_parse_number(entry, int) for entry in split_comma_list(text)]

    def validate(self, value: object) -> tuple[int, ...]:
        return tuple(dict.fromkeys(map(_validate_integer, value if isinstance(value, Iterable) else [value])))


class PositiveNumber[Value](Option[float | None, Value]):
    """`Value` is `float` if there is a default, and otherwise `float | None`."""

    metavar = "NUMBER"

    def parse(self, text: str) -> float:
        return _parse_number(text, float)

    def validate(self, value: object) -> Any:
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ToolkitError(f"{value!r} is not a finite number above 0.")
        return float(value)


class Fraction[Value](Option[float | None, Value]):
    """A number from 0 to `maximum`, or above 0 without `allow_zero`. `Value` is as in `PositiveNumber`.

    Command-line text is a percentage if it ends in `%`. Otherwise it is a fraction up to the lower end of
    `ambiguous_range`, a percentage from its upper end, and an error in between.
    """

    metavar = "PERCENT"

    def __init__(
        self,
        help: str,
        *,
        maximum: float = 1,
        allow_zero: bool = True,
        ambiguous_range: tuple[float, float] = (1, 1),
        **settings: Any,
    ) -> None:
        super().__init__(help, **settings)
        self.maximum = maximum
        self.allow_zero = allow_zero
        self.ambiguous_range = ambiguous_range

    def parse(self, text: str) -> float:
        number = _parse_number(text.removesuffix("%"), float)
        max_fraction, min_percentage = self.ambiguous_range
        if not text.endswith("%") and max_fraction < number < min_percentage:
            raise ToolkitError(f"{text} could be {number:g}% or {100 * number:g}%. Write it with %.")
        return number / 100 if text.endswith("%") or number > max_fraction else number

    def validate(self, value: object) -> Any:
        if not isinstance(value, Real):
            raise ToolkitError(f"{value!r} is not a fraction, such as 0.1 for 10%.")
        fraction = float(value)
        if not 0 <= fraction <= self.maximum or (fraction == 0 and not self.allow_zero):
            lower_bound = "at least 0" if self.allow_zero else "above 0"
            upper_bound = f" and at most {self.maximum:.0%}" if self.maximum < math.inf else ""
            raise ToolkitError(f"{fraction:g} is {100 * fraction:g}%. It must be {lower_bound}{upper_bound}.")
        return fraction


class NameList(Option[str | Iterable[str] | None, tuple[str, ...]]):
    """One name, an iterable or comma-separated names, in order and without duplicates."""

    metavar = "LIST"
    unset_value = ()

    def validate(self, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(split_comma_list(value) if isinstance(value, str) else map(str, value)))


class PrecisionList(NameList):
    """Precisions that a file can be exported in."""

    def validate(self, value: Any) -> tuple[str, ...]:
        from toolkit.runtime.locate import validate_precision

        return tuple(map(validate_precision, super().validate(value)))


class ExtraOutputList(NameList):
    """Names from `EXTRA_OUTPUTS`, in its order."""

    def validate(self, value: Any) -> tuple[str, ...]:
        names = super().validate(value)
        if unknown_names := [name for name in names if name not in EXTRA_OUTPUTS]:
            raise ToolkitError(f"{unknown_names[0]!r} is not valid. Choose from {', '.join(EXTRA_OUTPUTS)}.")
        return tuple(name for name in EXTRA_OUTPUTS if name in names)


class ClassRecall(Option[str | Mapping[str, float] | RequiredRecall | None, RequiredRecall | None]):
    """`CLASS=RECALL`, or a mapping with one such item. A class name may contain `=`."""

    metavar = "CLASS=RECALL"

    def validate(self, value: object) -> RequiredRecall:
        fraction = Fraction[float]("", allow_zero=False)
        if isinstance(value, RequiredRecall):
            label, recall = value.label, value.recall
        elif isinstance(value, Mapping) and len(value) == 1:
            ((label, recall),) = value.items()
        elif isinstance(value, str) and "=" in value:
            label, _, text = value.rpartition("=")
            recall = fraction.parse(text)
        else:
            raise ToolkitError(f"{value!r} is not one class with its recall, as in defective=0.95.")
        if fraction.validate(recall) == 1:
            raise ToolkitError("No number of validation images can support a recall of 100%. Give a lower one.")
        return RequiredRecall(str(label), float(recall))


class ClassNames(Option[StrPath | Iterable[str] | int | None, tuple[str, ...] | None]):
    """Class names, their count, or the path of a label file."""

    metavar = "NAMES|FILE"

    def parse(self, text: str) -> StrPath:
        return text if ("," in text or text.isdecimal()) and not os.path.isfile(text) else Path(text)

    def validate(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):
            from toolkit.data.label_files import read_label_file

            if not os.path.isfile(value):
                raise ToolkitError(f"There is no file {value}. Give a label file, or comma-separated names.")
            return read_label_file(Path(value))
        return tuple(split_comma_list(str(value)) if isinstance(value, str | int) else map(str, value))


class InputSize(Option[Size | str | None, Size | None]):
    metavar = "SIZE"

    def validate(self, value: object) -> Size:
        return parse_size(value)


class InputSizeList(Option[Size | str | Iterable[Size | str] | None, tuple[Size, ...]]):
    metavar = "SIZES"
    unset_value = ()

    def validate(self, value: object) -> tuple[Size, ...]:
        return parse_sizes(value)


class ChannelValues(Option[object, tuple[float, ...] | None]):
    """One number, or one per channel."""

    metavar = "LIST"

    def validate(self, value: object) -> tuple[float, ...]:
        return parse_numbers(value)


class NormalizationSpec(Option[object, Normalization | None]):
    metavar = "N"

    def validate(self, value: object) -> Normalization:
        return value if isinstance(value, Normalization) else parse_normalization(value)


class AnyPath(Option[StrPath | None, Path | None]):
    metavar = "PATH"

    def validate(self, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike):
            raise ToolkitError(f"Expected a path, not a {type(value).__name__}.")
        return Path(value)


class ExistingFile(AnyPath):
    metavar = "FILE"

    def validate(self, value: Any) -> Path:
        path = super().validate(value)
        if not os.path.isfile(path):
            raise ToolkitError(f"There is no file {path}.")
        return path
