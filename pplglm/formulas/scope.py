"""Capture the caller's variables that a formula uses: the originals may be mutated or be large."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

import cloudpickle

from pplglm.core.snapshot import create_snapshot
from pplglm.formulas.resolver import OPERATORS
from pplglm.formulas.transforms import STATEFUL_TRANSFORMS, TRANSFORMS

_UNFOLDABLE_NAME = r"_\d+|C|hashed|contr|Treatment|Sum|Helmert|Diff|Poly"
"""Column placeholders, categorical constructors and contrasts."""


class Scope(dict[str, object]):
    """The caller's objects that a formula uses. It is picklable even with modules and lambdas."""

    def __init__(self, objects: Mapping[str, object] = {}, sources: Mapping[str, str] = {}) -> None:
        super().__init__(objects)
        self.sources = sources
        """The source code of each folded constant."""

    def __reduce__(self) -> tuple[Callable[..., "Scope"], tuple[bytes, Mapping[str, str]]]:
        return _unpickle_scope, (cloudpickle.dumps(dict(self)), self.sources)


def _unpickle_scope(pickled: bytes, sources: Mapping[str, str]) -> Scope:
    return Scope(cloudpickle.loads(pickled), sources)


def capture_scope(
    tree: ast.AST, objects: dict[str, object], bound_names: Collection[str]
) -> tuple[str, Scope]:
    """Fold the constants in ``tree``, and return its code with snapshots of what that still uses.

    For ``df.x.mean()``, the scope holds one number instead of ``df``.
    """
    transformer = _ConstantFolder(objects, bound_names)
    tree = transformer.visit(tree)
    used_names = _collect_names(tree) & transformer.objects.keys()
    snapshots = {name: create_snapshot(transformer.objects[name]) for name in used_names}
    return ast.unparse(tree), Scope(snapshots, transformer.sources)


class _ConstantFolder(ast.NodeTransformer):
    """Evaluates subexpressions that read no column. Gives each stateful call a separate state."""

    def __init__(self, objects: dict[str, object], bound_names: Collection[str]) -> None:
        self.objects = dict(objects)
        self.bound_names = bound_names
        self.stateful_call_count = 0
        self.sources: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript) and self._is_constant(node):
            with suppress(Exception):  # Expression.evaluate_rows reports the error
                value = eval(ast.unparse(node), TRANSFORMS | OPERATORS | self.objects)
                if not isinstance(value, Iterator):
                    name = f"_constant{len(self.objects)}"
                    self.objects[name] = value
                    self.sources[name] = ast.unparse(node)
                    return ast.Name(name)
        self.generic_visit(node)
        if isinstance(node, ast.Call) and self._is_stateful(name := ast.unparse(node.func)):
            self.stateful_call_count += 1
            state_code = f"_states.setdefault({self.stateful_call_count}, {{}})"
            node.keywords.append(ast.keyword("_state", ast.parse(state_code, mode="eval").body))
            if name not in self.objects:
                node.keywords.append(ast.keyword("_freq_weights", ast.Name("_freq_weights")))
        return node

    def _is_constant(self, node: ast.AST) -> bool:
        names = _collect_names(node)
        return not names.isdisjoint(self.objects) and not any(
            re.fullmatch(_UNFOLDABLE_NAME, name)
            or name in self.bound_names
            or self._is_stateful(name)
            for name in names
        )

    def _is_stateful(self, name: str) -> bool:
        if name in self.objects:  # user-defined, and marked by formulaic's stateful_transform
            return hasattr(self.objects[name], "__is_stateful_transform__")
        return name in STATEFUL_TRANSFORMS and name not in self.bound_names


def _collect_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
