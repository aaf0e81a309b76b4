"""The arguments of each public function and its command: names, types, defaults, ranges and help, declared once.

`--help` imports these modules, so they import nothing heavy. The classes are not frozen, because mypy then gives an
inherited field its input type; an assignment is validated like an argument.
"""
