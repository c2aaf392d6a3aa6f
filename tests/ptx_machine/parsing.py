"""PTX text as basic blocks of instructions."""

import functools
import re
from dataclasses import dataclass

TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|b?f16x2|f32x2")


@dataclass
class Instruction:
    guard: str | None
    name: str
    flags: list[str]
    types: list[str]
    operands: list

    @property
    def opcode(self) -> str:
        return ".".join([self.name, *self.flags])


@functools.cache
def parse(ptx: str) -> tuple[list[str], list[list[Instruction]], dict[str, int], list[int]]:
    """Parameter names, basic blocks, the block of each label, and each block's place in the schedule."""
    ptx = re.sub(
        r"//.*|^\s*\.loc\s.*", "", ptx[ptx.index(".visible .entry") :].split(".section")[0], flags=re.M
    )
    head, body = ptx.split("{", 1)
    blocks, labels = [[]], {}
    for text in re.sub(r"^\s*\.file.*", "", body, flags=re.M).split(";"):
        text = text.lstrip("{} \t\n")
        while label := re.match(r"([$\w]+):(?!:)[\s{}]*", text):
            if not label[1].startswith(("$L__tmp", "$L__func")):
                labels[label[1]] = len(blocks)
                blocks.append([])
            text = text[label.end() :]
        if not text.strip() or text.startswith("."):
            continue
        guard, opcode, rest = re.match(r"(?:@(!?%?\w+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        name, *flags = opcode.split(".")
        operands = [o.strip() for o in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest, re.S)]
        operands = [re.findall(r"[^,\s{}]+", o) if o[0] == "{" else o for o in operands]
        blocks[-1].append(Instruction(guard, name, flags, [f for f in flags if TYPE.fullmatch(f)], operands))
        if name in ("bra", "ret"):
            blocks.append([])
    return re.findall(r"\.param[^,)]*?(\w+)\s*[,)]", head), blocks, labels, _schedule(blocks, labels)


def _schedule(blocks: list[list[Instruction]], labels: dict[str, int]) -> list[int]:
    """Reverse postorder, in which threads that went separate ways meet again before they go on."""
    order, seen = [], set()

    def visit(index: int) -> None:
        if index in seen or index == len(blocks):
            return
        seen.add(index)
        last = blocks[index][-1] if blocks[index] else None
        jumps = last is not None and last.name in ("bra", "ret")
        following = [index + 1] * (not jumps or last.guard is not None)
        if jumps and last.name == "bra":
            following.append(labels[last.operands[0]])
        for successor in sorted(following, reverse=True):
            visit(successor)
        order.append(index)

    visit(0)
    return order[::-1]
