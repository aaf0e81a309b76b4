"""A dataclass field that is both a keyword argument and a command-line option, and functions that take such fields."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any, cast, get_args, get_origin

from toolkit.errors import ToolkitError


class OptionError(ToolkitError):
    """An invalid value. The message names the keyword; the command line reports `reason` under `flag` instead."""

    flag: str
    reason: str


class Option[Input, Value]:
    """A descriptor for a dataclass field that accepts an `Input`, validates it, and stores a `Value`.

    `help` is the text for `--help`; without it the field is a keyword only. `flags` defaults to the field's name, as in
    `--batch-size`. `default` replaces None.
    """

    metavar: str | None = None
    unset_value: Any = None  # stored when the argument and `default` are both None

    def __init__(
        self, help: str | None = None, *, flags: tuple[str, ...] = (), metavar: str | None = None, default: Any = None
    ) -> None:
        self.help = help
        self.flags = flags
        self.metavar = metavar or self.metavar
        self.default = default

    def parse(self, text: str) -> Any:
        """Convert command-line text to an `Input`. Range checks belong in `validate`."""
        return text

    def validate(self, value: Any) -> Value:
        """Normalize a `value` other than None, or raise ToolkitError. It must accept its own result."""
        return value

    def convert(self, value: Input | None) -> Value:
        """Apply the default and `validate`, and name this option in any error."""
        argument = self.default if value is None else value
        try:
            return self.unset_value if argument is None else self.validate(argument)
        except ToolkitError as cause:
            raise self.create_error(str(cause)) from None

    def create_error(self, reason: str) -> OptionError:
        error = OptionError(f"{self.name}: {reason}")
        error.flag = self.flags[-1]
        error.reason = reason
        return error

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flags = self.flags or (f"--{name.replace('_', '-')}",)

    def __get__(self, instance: object, owner: type) -> Value:
        return self.default if instance is None else vars(instance)[self.name]  # dataclass reads the default this way

    def __set__(self, instance: object, value: Input) -> None:
        vars(instance)[self.name] = self.convert(value)


def get_options(arguments_class: Any) -> dict[str, Option[Any, Any]]:
    """The `Option` fields of a dataclass, by name, in declaration order."""
    attributes = {
        field.name: inspect.getattr_static(arguments_class, field.name, None) for field in fields(arguments_class)
    }
    return {name: attribute for name, attribute in attributes.items() if isinstance(attribute, Option)}


def _get_input_type(option_type: Any) -> object:
    """The type that a field annotated with `option_type` accepts, such as `int | None` for `Integer`."""
    if get_origin(option_type):  # generic in its value, as in Choice[Split]
        return get_args(option_type)[0] | None
    return get_args(option_type.__orig_bases__[0])[0]


def accept_fields_of[**Parameters, Arguments, Result](
    arguments_class: Callable[Parameters, Arguments],
) -> Callable[[Callable[[Arguments], Result]], Callable[Parameters, Result]]:
    """Turn a function of one dataclass into a function of its fields, for callers, `help()` and type checkers alike."""
    options = get_options(arguments_class)
    parameters = {
        name: parameter.replace(annotation=_get_input_type(parameter.annotation)) if name in options else parameter
        for name, parameter in inspect.signature(arguments_class).parameters.items()
    }

    def decorate(function: Callable[[Arguments], Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call(*positional: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            if unknown_names := keywords.keys() - parameters.keys():
                raise ToolkitError(f"There is no option {min(unknown_names)}.")
            return function(arguments_class(*positional, **keywords))

        cast(Any, call).__signature__ = inspect.signature(function).replace(parameters=list(parameters.values()))
        return call

    return decorate
