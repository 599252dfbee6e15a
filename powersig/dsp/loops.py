"""`@compiled`: machine code for a plain Python loop that NumPy could only do in many passes.

The function takes whole numbers, floats and flat arrays, and writes its results into arrays. Its body may hold
assignments, `for` over `range`, and the expressions in `_Function.value`. Indices count from 0 and are checked.
Where no code can be compiled it runs as it stands, and is only slower.
"""

import ast
import ctypes
import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

import numpy as np

from powersig.dsp.machine_code import address_of, processor

P = ParamSpec("P")
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}


def compiled(function: Callable[P, None]) -> Callable[P, None]:
    """Compile on first use, once for each mix of types."""
    text = inspect.getsource(function)  # now, as an upgrade may have replaced the file by then

    @cache
    def code_for(types: tuple[Any, ...]) -> Callable[..., int] | None:
        if (host := processor()) is None:
            return None
        source = str(_Function(text, types).module)
        plain: dict[type, list[Any]] = {int: [ctypes.c_int64], float: [ctypes.c_double]}
        slots = (slot for each in types for slot in plain.get(each, [ctypes.c_void_p, ctypes.c_int64]))
        return ctypes.CFUNCTYPE(ctypes.c_int8, *slots)(address_of(function.__name__, source, host))

    @wraps(function)
    def run(*arguments: Any) -> None:
        types: list[Any] = []
        slots: list[Any] = []
        for each in arguments:
            if isinstance(each, np.ndarray):
                if each.ndim != 1 or not each.flags.c_contiguous:
                    raise ValueError(f"{function.__name__} takes only flat arrays")
                types.append(each.dtype.char)
                slots += each.ctypes.data, len(each)
            else:
                types.append(int if isinstance(each, int) else float)
                slots.append(each)
        if (code := code_for(tuple(types))) is None:
            function(*arguments)  # type: ignore[call-arg]
        elif code(*slots):
            raise IndexError(f"an index in {function.__name__} is out of bounds")

    return run  # type: ignore[return-value]


class _Function:
    """A function in LLVM's terms. It returns 1 if an index is out of bounds."""

    def __init__(self, text: str, types: tuple[Any, ...]) -> None:
        from llvmlite import ir

        (tree,) = ast.parse(text).body
        assert isinstance(tree, ast.FunctionDef)
        self._whole, self._double, self._single = ir.IntType(64), ir.DoubleType(), ir.FloatType()
        kinds = {int: self._whole, float: self._double, "d": self._double, "f": self._single}
        kinds |= {char: ir.IntType(8 * np.dtype(char).itemsize) for char in "?bhilq"}
        slots = [[kinds[t].as_pointer(), self._whole] if isinstance(t, str) else [kinds[t]] for t in types]
        self.module = ir.Module()
        signature = ir.FunctionType(byte := ir.IntType(8), [slot for each in slots for slot in each])
        made = ir.Function(self.module, signature, tree.name)
        self._at, self._outside = ir.IRBuilder(made.append_basic_block()), made.append_basic_block()
        ir.IRBuilder(self._outside).ret(byte(1))
        given = iter(made.args)
        self._names: dict[str, Any] = {
            argument.arg: (next(given), next(given)) if isinstance(kind, str) else next(given)
            for argument, kind in zip(tree.args.args, types, strict=True)
        }
        self.run(tree.body[bool(ast.get_docstring(tree)) :])
        self._at.ret(byte(0))

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self._assign(target, self.value(value))
                case ast.AugAssign(target, operator, value):
                    self._assign(target, self.value(ast.BinOp(target, operator, value)))
                case ast.For(ast.Name(counter), ast.Call(ast.Name("range"), [count]), body, []):
                    self._loop(counter, self.value(count), body)
                case _:
                    raise NotImplementedError(ast.unparse(statement))

    def value(self, expression: ast.expr) -> Any:
        at = self._at
        match expression:
            case ast.Constant(int() | float() as number):
                return (self._whole if isinstance(number, int) else self._double)(number)
            case ast.Name(name):
                return self._names[name]
            case ast.Subscript():
                item = at.load(self._place(expression))
                return item if item.type in (self._double, self._single) else at.sext(item, self._whole)
            case ast.BinOp(left, operator, right):
                a, b = self._alike(left, right)
                return getattr(at, "f" * (a.type != self._whole) + _ARITHMETIC[type(operator)])(a, b)
            case ast.IfExp(test, one, other):  # both sides are computed
                return at.select(at.icmp_signed("!=", self.value(test), self._whole(0)), *self._alike(one, other))
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                a, b = self._alike(left, right)
                compare = at.icmp_signed if a.type == self._whole else at.fcmp_ordered
                return at.select(compare("<" if name == "min" else ">", b, a), b, a)
            case ast.Call(ast.Name("int"), [number]):
                found = self.value(number)
                return found if found.type == self._whole else at.fptosi(found, self._whole)
            case ast.Call(ast.Attribute(_, "float32"), [number]):
                return self._as(self.value(number), self._single)
            case ast.Call(ast.Name("len"), [ast.Name(name)]):
                return self._names[name][1]
        raise NotImplementedError(ast.unparse(expression))

    def _loop(self, counter: str, count: Any, body: list[ast.stmt]) -> None:
        """What the body assigns to a name from before the loop is carried from turn to turn."""
        at, names = self._at, self._names
        stored = (node for each in body for node in ast.walk(each) if isinstance(node, ast.Name))
        names[counter] = self._whole(0)
        carried = sorted({node.id for node in stored if isinstance(node.ctx, ast.Store)} & set(names) | {counter})
        before, (head, inside, after) = at.block, (at.append_basic_block() for _ in range(3))
        at.branch(head)
        at.position_at_end(head)
        joins = {name: at.phi(names[name].type) for name in carried}
        for name, join in joins.items():
            join.add_incoming(names[name], before)
        self._names = names | joins
        at.cbranch(at.icmp_signed("<", joins[counter], count), inside, after)
        at.position_at_end(inside)
        self.run(body)
        self._names[counter] = at.add(joins[counter], self._whole(1))
        for name, join in joins.items():
            join.add_incoming(self._names[name], at.block)
        at.branch(head)
        at.position_at_end(after)
        self._names = names | joins

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        else:
            place = self._place(target)
            self._at.store(self._as(value, place.type.pointee), place)

    def _place(self, item: ast.expr) -> Any:
        assert isinstance(item, ast.Subscript)
        (array, length), index, at = self.value(item.value), self.value(item.slice), self._at
        within = at.append_basic_block()
        at.cbranch(at.icmp_unsigned("<", index, length), within, self._outside).set_weights([1000, 1])
        at.position_at_end(within)
        return at.gep(array, [index])

    def _alike(self, left: ast.expr, right: ast.expr) -> tuple[Any, Any]:
        a, b = self.value(left), self.value(right)
        return (a, b) if a.type == b.type else (self._as(a, self._double), self._as(b, self._double))

    def _as(self, value: Any, kind: Any) -> Any:
        at = self._at
        if value.type == self._whole:
            return at.sitofp(value, kind) if kind in (self._double, self._single) else at.trunc(value, kind)
        return at.fpext(value, kind) if kind == self._double else at.fptrunc(value, kind)
