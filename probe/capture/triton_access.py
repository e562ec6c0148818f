"""Which of its pointers a Triton kernel reads and writes, going by its source.

Comparing tensors before and after a launch would have to wait for the device, and would miss a kernel that fails to
write. Where the source leaves it open, a pointer counts as both read and written.
"""

import ast
import builtins
import functools
import inspect
import textwrap
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from probe.hooks.triton_launches import source_function

Names = frozenset[str]
Constants = tuple[tuple[str, Any], ...]  # the arguments that decide branches when a kernel is compiled

_READS = {"load", "gather", "load_tensor_descriptor", "_experimental_descriptor_load"}
_WRITES = {"store", "scatter", "store_tensor_descriptor", "_experimental_descriptor_store"}
_PLAIN_SYNTAX = (ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.cmpop, ast.boolop, ast.unaryop)
_MAX_DEPTH = 8  # of kernels that call others
_UNKNOWN = object()


class Access(NamedTuple):
    """By the names of a kernel's parameters."""

    read: Names
    written: Names
    returned: Names  # those from which the result of a helper may be a pointer


@functools.lru_cache(maxsize=4096)
def access_of(function: FunctionType, constants: Constants = (), depth: int = 0) -> Access:
    parameters = frozenset(inspect.signature(function).parameters)
    if (tree := _syntax_of(function)) is None or depth > _MAX_DEPTH:
        return Access(parameters, parameters, parameters)
    walk = _Walk(function, tree, dict(constants), depth)
    known = None
    while known != walk.pointers:  # a loop may use a pointer above the line that makes it
        known = dict(walk.pointers)
        walk.visit(tree)
    return Access(frozenset(walk.read), frozenset(walk.written), frozenset(walk.returned))


@functools.lru_cache(maxsize=1024)
def _syntax_of(function: FunctionType) -> ast.Module | None:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    return ast.Module(definition.body, []) if isinstance(definition, ast.FunctionDef) else None


class _Walk(ast.NodeVisitor):
    """Follows each parameter through the variables that are computed from it. What is loaded is no pointer."""

    def __init__(self, function: FunctionType, tree: ast.Module, constants: dict[str, Any], depth: int) -> None:
        assigned = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self._constants = {name: value for name, value in constants.items() if name not in assigned}
        self._scope = {**vars(builtins), **function.__globals__, **inspect.getclosurevars(function).nonlocals}
        self._depth = depth
        self.pointers = {name: frozenset([name]) for name in inspect.signature(function).parameters}
        self.read, self.written, self.returned = set[str](), set[str](), set[str]()

    def generic_visit(self, node: ast.AST) -> Names:
        """Returns the parameters that an expression may point into."""
        return frozenset().union(*map(self.visit, ast.iter_child_nodes(node)))

    def visit_Name(self, node: ast.Name) -> Names:
        return self.pointers.get(node.id, frozenset())

    def visit_Attribute(self, node: ast.Attribute) -> Names:
        pointers: Names = self.visit(node.value)
        return frozenset() if node.attr in ("dtype", "type", "shape") else pointers

    def visit_Assign(self, node: ast.Assign) -> Names:
        return self._assign(node.targets, node.value)

    def visit_AugAssign(self, node: ast.AugAssign) -> Names:
        return self._assign([node.target], node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Names:
        return self._assign([node.target], node.value or ast.Constant(None))

    def visit_Return(self, node: ast.Return) -> Names:
        self.returned |= self.generic_visit(node)
        return frozenset()

    def visit_If(self, node: ast.If) -> Names:
        self.visit(node.test)
        if (taken := self._value_of(node.test)) is _UNKNOWN:
            statements = node.body + node.orelse
        else:
            statements = node.body if taken else node.orelse
        return self.generic_visit(ast.Module(statements, []))

    def visit_Call(self, node: ast.Call) -> Names:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        receiver = self.visit(node.func.value) if isinstance(node.func, ast.Attribute) else frozenset()
        arguments = [self.visit(argument) for argument in (*node.args, *(keyword.value for keyword in node.keywords))]
        everything: Names = receiver.union(*arguments)
        callee = self._object_of(node.func)
        if (helper := _helper_behind(callee)) is not None:
            return self._call_helper(helper, node)
        if name in _READS | _WRITES or name.startswith("atomic_"):
            by_keyword = [self.visit(keyword.value) for keyword in node.keywords if keyword.arg == "pointer"]
            pointers = receiver or next(iter(by_keyword + arguments), frozenset())
            if name not in _WRITES:
                self.read |= pointers
            if name not in _READS:
                self.written |= pointers
            return frozenset()
        if (callee is _UNKNOWN and isinstance(node.func, ast.Name)) or name == "inline_asm_elementwise":
            self.read |= everything
            self.written |= everything
        return everything

    def _call_helper(self, helper: FunctionType, node: ast.Call) -> Names:
        given = dict(zip(inspect.signature(helper).parameters, node.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        values = ((name, self._value_of(argument)) for name, argument in given.items())
        access = access_of(helper, tuple(pair for pair in values if pair[1] is not _UNKNOWN), self._depth + 1)
        read, written, returned = (
            frozenset().union(*(self.visit(given[name]) for name in names if name in given)) for names in access
        )
        self.read |= read
        self.written |= written
        return returned

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> Names:
        for target in targets:
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                for one, its_value in zip(target.elts, value.elts, strict=True):
                    self._assign([one], its_value)
                continue
            pointers = self.visit(value)
            for name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                self.pointers[name] = self.pointers.get(name, frozenset()) | pointers
        return frozenset()

    def _value_of(self, node: ast.expr) -> Any:
        """Of a plain expression over the constants."""
        if not all(isinstance(part, (*_PLAIN_SYNTAX, ast.Load)) for part in ast.walk(node)):
            return _UNKNOWN
        try:
            return eval(compile(ast.Expression(node), "<kernel>", "eval"), {"__builtins__": {}}, self._constants)
        except (NameError, TypeError):
            return _UNKNOWN

    def _object_of(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return _UNKNOWN if node.id in self.pointers else self._scope.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute) and isinstance(module := self._object_of(node.value), ModuleType):
            return getattr(module, node.attr, _UNKNOWN)
        return _UNKNOWN


def _helper_behind(callee: Any) -> FunctionType | None:
    """The source of another function under `triton.jit`, unless it is part of Triton's language."""
    function = source_function(getattr(callee, "fn", None))
    return None if function is None or function.__module__.startswith("triton.") else function
