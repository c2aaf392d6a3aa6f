"""Instructions that work on registers alone."""

import functools
import operator

import numpy as np

from ptx_machine.parsing import Instruction
from ptx_machine.threads import Threads
from ptx_machine.values import decode, encode, width


def flush(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def truncated_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) * b + c


ARITHMETIC = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": np.abs, "fma": fused,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert, "rem": np.fmod,
    "ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rcp": lambda a: 1 / a, "rsqrt": lambda a: 1 / np.sqrt(a),
    "copysign": lambda a, b: np.copysign(b, a), "mov": lambda a: a, "cvta": lambda a: a,
}  # fmt: skip
COMPARISONS = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b), "nan": lambda a, b: (a != a) | (b != b),
}  # fmt: skip
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


class Arithmetic(Threads):
    def arithmetic(self, i: Instruction) -> None:
        if not i.types:
            raise NotImplementedError(i.opcode)
        kind, (target, *sources) = i.types[0], i.operands
        if not kind.endswith("x2"):
            kinds = [i.types[-1]] * (len(sources) - 1) + [kind]  # sm_100 adds 16-bit values to an fp32 one
            return self.write(target, self.compute(i, kind, list(map(self.read, sources, kinds))), kind)
        half, shift = kind[:-2], np.uint64(width(kind) // 2)
        low, high = (
            encode(self.compute(i, half, [decode(self.bits(s) >> by, half) for s in sources]), half)
            for by in (np.uint64(0), shift)
        )
        self.write(target, high.astype(np.uint64) << shift | low, f"b{width(kind)}")

    def compute(self, i: Instruction, kind: str, values: list) -> np.ndarray:
        real = "f" in kind
        if "ftz" in i.flags:
            values = [flush(v) for v in values]
        if i.name in ("min", "max"):
            exact = "NaN" in i.flags or not real
            result = functools.reduce(getattr(np, f"{i.name}imum" if exact else f"f{i.name}"), values)
        elif i.name == "div":
            result = values[0] / values[1] if real else truncated_division(*values)
        elif i.name == "mul" and real:
            result = values[0] * values[1]
        elif i.name in ARITHMETIC and not {"rz", "rm", "rp", "cc"} & set(i.flags):
            result = ARITHMETIC[i.name](*values)
        else:
            raise NotImplementedError(i.opcode)
        result = np.nan_to_num(result).clip(0, 1) if "sat" in i.flags else result
        return flush(result) if "ftz" in i.flags else result

    def op_mul(self, i: Instruction) -> None:
        kind = i.types[-1]
        if "f" in kind:
            return self.arithmetic(i)
        a, b = (self.read(s, kind) for s in i.operands[1:3])
        wide = np.int64 if kind[0] == "s" else np.uint64
        if "hi" in i.flags and width(kind) == 64:
            product = (a.astype(object) * b.astype(object) >> 64).astype(wide)
        else:
            product = a.astype(wide) * b.astype(wide) >> wide(width(kind) * ("hi" in i.flags))
        kind = f"{kind[0]}{2 * width(kind)}" if "wide" in i.flags else kind
        self.write(
            i.operands[0],
            product + self.read(i.operands[3], kind).astype(wide) if i.name == "mad" else product,
            kind,
        )

    op_mad = op_mul

    def op_shl(self, i: Instruction) -> None:
        kind = i.types[-1]
        a, by = self.read(i.operands[1], kind), np.minimum(self.read(i.operands[2], "u32"), 64)
        self.write(
            i.operands[0], a << by.astype(a.dtype) if i.name == "shl" else a >> by.astype(a.dtype), kind
        )

    op_shr = op_shl

    def op_shf(self, i: Instruction) -> None:
        low, high, by = (self.read(s, "u32").astype(np.uint64) for s in i.operands[1:])
        both, by = high << 32 | low, np.minimum(by, 32) if "clamp" in i.flags else by & 31
        self.write(i.operands[0], both << by >> 32 if "l" in i.flags else both >> by, "b32")

    def op_bfe(self, i: Instruction) -> None:
        kind = i.types[-1]
        a = self.read(i.operands[1], kind)
        start, length = ((self.read(s, "u32") & 255).astype(a.dtype) for s in i.operands[2:])
        self.write(i.operands[0], a >> start << (width(kind) - length) >> (width(kind) - length), kind)

    def op_bfi(self, i: Instruction) -> None:
        a, b, start, length = (self.read(s, i.types[-1]) for s in i.operands[1:])
        mask = ((np.ones_like(a) << length) - 1) << start
        self.write(i.operands[0], a << start & mask | b & ~mask, i.types[-1])

    def op_prmt(self, i: Instruction) -> None:
        a, b, choice = (self.read(s, "u32").astype(np.uint64) for s in i.operands[1:])
        result = np.zeros(self.size, np.uint64)
        for byte in range(4):
            nibble = choice >> 4 * byte
            chosen = (b << 32 | a) >> 8 * (nibble & 7) & 255
            result |= np.where(nibble & 8, (chosen >> 7) * 255, chosen) << 8 * byte
        self.write(i.operands[0], result, "b32")

    def op_mov(self, i: Instruction) -> None:
        (target, source), kind = i.operands, i.types[-1]
        parts = target if isinstance(target, list) else source
        if not isinstance(parts, list):
            return self.write(target, self.bits(source), kind if kind == "pred" else f"b{width(kind)}")
        size = width(kind) // len(parts)
        if parts is source:
            pieces = (self.read(p, f"b{size}").astype(np.uint64) << size * n for n, p in enumerate(parts))
            return self.write(target, functools.reduce(operator.or_, pieces), kind)
        whole = self.read(source, kind)
        for n, part in enumerate(parts):
            self.write(part, whole >> size * n, f"b{size}")

    def op_setp(self, i: Instruction) -> None:
        a, b = (self.read(s, i.types[-1]) for s in i.operands[1:3])
        test = i.flags[0]
        if i.types[-1].endswith("x2") or "|" in i.operands[0]:
            raise NotImplementedError("setp with two results")
        result = (
            COMPARISONS[test](a, b)
            if test in COMPARISONS
            else COMPARISONS[test[:2]](a, b) | (a != a) | (b != b)
        )
        if len(i.operands) == 4:
            result = ARITHMETIC[i.flags[1]](result, self.read(i.operands[3], "pred"))
        self.write(i.operands[0], result, "pred")

    def op_selp(self, i: Instruction) -> None:
        kind = f"b{width(i.types[-1])}"
        a, b = (self.read(s, kind) for s in i.operands[1:3])
        self.write(i.operands[0], np.where(self.read(i.operands[3], "pred"), a, b), kind)

    def op_cvt(self, i: Instruction) -> None:
        if len(i.types) != 2 or {"rz", "rm", "rp", "rs", "sat", "relu", "satfinite"} & set(i.flags):
            raise NotImplementedError(i.opcode)
        to, source = i.types
        values = [self.read(s, source) for s in i.operands[1:]]
        if to.endswith("x2"):
            high, low = (encode(v, to[:-2]).astype(np.uint32) for v in values)
            return self.write(i.operands[0], high << 16 | low, "b32")
        value = next((round_(values[0]) for flag, round_ in ROUNDINGS.items() if flag in i.flags), values[0])
        if "f" not in to:
            limits = np.iinfo(f"{'i' if to[0] == 's' else 'u'}{width(to) // 8}")
            if "f" in source:
                value = np.nan_to_num(value.astype(np.float64)).clip(limits.min, limits.max)
            value, to = (
                value.astype(limits.dtype),
                "s64" if to[0] == "s" else to,
            )  # sign-extends into a wider register
        self.write(i.operands[0], value, to)
