"""The syntax of the executable examples in the README and in docs/."""

import re

EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
"""Captures an example's code and its expected output, which is optional."""
