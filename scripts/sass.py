"""Assembles a kernel's PTX with NVIDIA's tools, and finds the instructions that the usual call runs for a row."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

# The compiler marks a branch with a comment: "rare" if the usual call skips it, "extra" if it needs a residual, and
# "warps" if it needs a row of several warps. Each becomes a line number, which ptxas carries into the SASS.
MARKS = ("", "rare", "extra", "warps")


@cache
def tool(name: str) -> str:
    own = Path(__file__).resolve().parents[1] / ".deps"
    folders = [os.environ["PATH"], "/usr/local/cuda/bin", f"{own}/cuda/bin", f"{own}/nvdisasm/bin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise SystemExit(f"{name} was not found; run scripts/setup cuda")
    return found


@dataclass(eq=False)
class Block:
    opcodes: list[str] = field(default_factory=list)
    marks: Counter[str] = field(default_factory=Counter)
    after: list[Block] = field(default_factory=list)

    def has(self, opcode: str) -> bool:
        return any(own.startswith(opcode) for own in self.opcodes)


@dataclass
class Assembled:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    blocks: list[Block]


def prepared(ptx: str) -> str:
    """With the marks as line numbers."""
    head, brace, body = ptx.partition("\n{\n")
    lines = []
    for part in re.findall(r"(?ms).+?(?:\bbra\b[^\n]*\n|^\$L__\w+:\n|\Z)", body):  # up to a branch or a label
        mark = max((i for i, name in enumerate(MARKS) if f"// {name}\n" in part), default=0)
        lines.append(f".loc 1 {mark + 1} 0\n{part}")
    return f'{head}{brace}{"".join(lines)}.file 1 "marks"\n'


def assemble(ptx: str, architecture: int) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(prepared(ptx))
        said = run(tool("ptxas"), "-v", "-lineinfo", f"-arch=sm_{architecture}", "-o", str(binary), str(source))
        sass = run(tool("nvdisasm"), "--print-code", "--print-line-info", "--no-dataflow", str(binary))

    def figure(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, said)))

    return Assembled(
        figure(r"Used (\d+) reg"), figure(r"(\d+) bytes spill st"), figure(r"(\d+) bytes smem"), parse(sass)
    )


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{Path(command[0]).name}: {done.stderr.strip()}")
    return done.stdout + done.stderr


def parse(sass: str) -> list[Block]:
    blocks, labels, jumps, mark, falls = [Block()], dict[str, Block](), [], "", True

    def begin_block() -> None:
        blocks.append(Block())
        if falls:
            blocks[-2].after.append(blocks[-1])

    for line in sass.splitlines():
        if found := re.search(r'//## File "marks", line (\d+)', line):
            mark = MARKS[int(found[1]) - 1]
        elif found := re.match(r"(\.L_\w+):", line):
            begin_block()
            labels[found[1]], falls = blocks[-1], True
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?([\w.]+)(.*);", line):
            guard, opcode, operands = found.groups()
            if opcode.startswith("CALL") and "`(.L_" in operands:  # how a long loop ends on sm_80
                opcode = "BRA"
            blocks[-1].opcodes.append(opcode)
            blocks[-1].marks[mark] += 1
            if opcode.startswith(("BRA", "EXIT", "RET")):
                if opcode.startswith("BRA") and "DIV" not in opcode:  # no warp of ours diverges at a shuffle
                    jumps.append((blocks[-1], operands.partition("`(")[2].partition(")")[0]))
                falls = guard is not None or "," in operands
                begin_block()
                falls = True
    for block, label in jumps:
        block.after.append(labels[label])
    return blocks


def loops_of(entry: Block) -> tuple[list[Block], dict[Block, set[Block]]]:
    """The blocks in an order in which only a loop goes back, and the blocks of the loop that each head starts."""
    order: list[Block] = []
    before: dict[Block, list[Block]] = {entry: []}
    stack = [(entry, iter(entry.after))]
    while stack:
        block, rest = stack[-1]
        if (following := next(rest, None)) is None:
            order.append(stack.pop()[0])
            continue
        if following not in before:
            stack.append((following, iter(following.after)))
        before.setdefault(following, []).append(block)
    order.reverse()
    loops: dict[Block, set[Block]] = {}
    place = {block: i for i, block in enumerate(order)}
    for head in order:
        left = [block for block in before[head] if place[block] >= place[head]]
        while left:
            body = loops.setdefault(head, {head})
            if (block := left.pop()) not in body:
                body.add(block)
                left += before[block]
    return order, loops


def row_instructions(kernel: Assembled, loops_over_rows: bool, tiles: int, skipped: set[str]) -> Counter[str]:
    """Those on the longest way through a row that enters no skipped branch, and no slow path of a division.

    A predicated instruction counts, since it is issued. A loop inside the row counts once for each tile.
    """
    order, loops = loops_of(kernel.blocks[0])
    if not loops_over_rows:
        return longest_way(order, loops, tiles, skipped)
    counts: Counter[str] = Counter()
    for head, body in loops.items():  # a tiled backward has such a loop for each of its launches
        is_outermost = not any(head in other for other in loops.values() if other is not body)
        if is_outermost and any(b.has("STG") for b in body) and any(b.has("LDG") for b in body):
            inner = {other: blocks for other, blocks in loops.items() if other is not head}
            counts += longest_way([block for block in order if block in body], inner, tiles, skipped)
    return counts


def longest_way(order: list[Block], loops: dict[Block, set[Block]], tiles: int, skipped: set[str]) -> Counter[str]:
    place = {block: i for i, block in enumerate(order)}
    best: dict[Block, tuple[int, list[Block]]] = {}
    for block in reversed(order):
        exits = [
            out for head in block.after if block in loops.get(head, ()) for out in head.after if out not in loops[head]
        ]
        onward = [best[later] for later in block.after + exits if place.get(later, -1) > place[block]]
        score, way = max(onward, key=lambda found: found[0], default=(0, []))
        unwanted = sum(block.marks[mark] for mark in skipped)
        is_avoided = block.has("CALL") or 2 * unwanted > len(block.opcodes)
        best[block] = (score + (-1000 if is_avoided else len(block.opcodes) - 2 * unwanted), [block, *way])
    counts: Counter[str] = Counter()
    for block in best[order[0]][1]:
        counts.update(block.opcodes * (tiles if any(block in body for body in loops.values()) else 1))
    return counts
