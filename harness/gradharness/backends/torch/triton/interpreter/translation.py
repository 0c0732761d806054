"""Rewriting a kernel as a Python function in which each operation is a call to `Language`.

Triton's syntax is Python's, but not its meaning: `a and b` works on blocks, `i = 0` makes an int32.
The function keeps the kernel's file and lines, so findings, tracebacks and pdb point into it.
"""

import ast
import copy
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_LANGUAGE = "_gradharness_language"
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not",
}


def translated(kernel: Any, language: Any) -> Callable[..., Any]:
    """Return a `JITFunction` as a Python function that runs one program."""
    return _translated(kernel.fn, kernel.src, _line_of_def(kernel), language)


def _line_of_def(kernel: Any) -> int:
    before = next(i for i, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    return int(kernel.starting_line_number + before)


@functools.lru_cache(maxsize=2048)
def _translated(fn: FunctionType, source: str, line: int, language: Any) -> Callable[..., Any]:
    definition = ast.increment_lineno(ast.parse(source), line - 1).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    definition.returns, definition.args.defaults = None, []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    definition.name = "_kernel"  # Under its own name it would hide the `JITFunction` from itself.
    _Rewriter(skips_iterations=language.skips_iterations).visit(definition)

    free = fn.__code__.co_freevars
    module: Any = ast.parse(f"def close({', '.join([_LANGUAGE, *free])}): return _kernel")
    module.body[0].body.insert(0, definition)
    defined: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(module), fn.__code__.co_filename, "exec")
    exec(code, fn.__globals__, defined)
    result: FunctionType = defined["close"](
        language, *(cell.cell_contents for cell in fn.__closure__ or ())
    )
    result.__defaults__, result.__kwdefaults__ = fn.__defaults__, fn.__kwdefaults__
    result.__code__ = result.__code__.replace(co_name=fn.__name__)
    result.__qualname__ = fn.__qualname__
    return result


def _call(method: str, at: ast.AST, *args: ast.expr | str) -> ast.expr:
    function = ast.Attribute(ast.Name(_LANGUAGE, ast.Load()), method, ast.Load())
    values = [ast.Constant(arg) if isinstance(arg, str) else arg for arg in args]
    call = ast.copy_location(ast.Call(function, values, []), at)
    for node in (function, function.value):  # Python gives a method call the line of its name.
        ast.copy_location(node, at)
        node.end_lineno, node.end_col_offset = call.lineno, call.col_offset
    return call


class _Rewriter(ast.NodeTransformer):
    def __init__(self, *, skips_iterations: bool) -> None:
        self._skips_iterations = skips_iterations

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call("callee", node, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        loads = isinstance(node.ctx, ast.Load)
        return _call("attribute", node, node.value, node.attr) if loads else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        loads = isinstance(node.ctx, ast.Load)
        return _call("item", node, node.value, node.slice) if loads else node

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        self.generic_visit(node)
        parts = [part or ast.Constant(None) for part in (node.lower, node.upper, node.step)]
        return _call("slice", node, *parts)

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        return ast.copy_location(ast.Tuple(node.elts, node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _call("tuple", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return _call("binary", node, _OPERATORS[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("unary", node, _OPERATORS[type(node.op)], node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        if not all(type(op) in _OPERATORS for op in node.ops):  # `is`, `in`
            node.left, *node.comparators = (_call("plain", node, x) for x in operands)
            return node
        first, *others = (
            _call("binary", node, _OPERATORS[type(op)], left, right)
            for op, left, right in zip(node.ops, operands, node.comparators, strict=False)
        )
        return functools.reduce(lambda a, b: _call("binary", node, "and", a, b), others, first)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        lazy = [ast.copy_location(ast.Lambda(nothing, value), value) for value in node.values]
        return _call("logical", node, "and" if isinstance(node.op, ast.And) else "or", *lazy)

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("truth", node.test, node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self.visit_If(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("repeats", node.test, node.test)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)  # A kernel is compiled without its assertions.

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call("assigned", node, node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        old = copy.copy(node.target)
        old.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(old, node.op, node.value), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        assignment = ast.copy_location(ast.Assign([node.target], node.value), node)
        if "constexpr" in ast.unparse(node.annotation):
            return self.generic_visit(assignment)
        return self.visit_Assign(assignment)

    def visit_For(self, node: ast.For) -> ast.AST:
        names = [n for statement in node.body for n in ast.walk(statement)]
        assigned = {n.id: n for n in names if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        self.generic_visit(node)
        if self._skips_iterations:  # The loop then advances the variables that it carries.
            loop = f"_loop_{node.lineno}"
            node.iter = ast.NamedExpr(ast.Name(loop, ast.Store()), node.iter)
            for name, last_assignment in assigned.items():
                carry = f"{name} = {_LANGUAGE}.carried({loop}, {name!r}, {name})"
                statement = ast.parse(f"try: {carry}\nexcept NameError: pass").body[0]
                for part in ast.walk(statement):
                    ast.copy_location(part, last_assignment)
                node.body.insert(0, statement)
        return node
