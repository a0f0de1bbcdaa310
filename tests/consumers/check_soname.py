"""Fails if a program that is linked to a soname would break on today's headers: check_soname.py SONAME [--record]

tests/consumers/SONAME.txt has what such a program depends on: each public struct, and each function's symbol.
--record adds the new ones, and never changes a line.
"""

import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def declarations():
    text = "".join((HERE / "../../runtime/include/normkiln" / name).read_text() for name in ("normkiln.h", "ops.h"))
    text = " ".join(re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL).split())
    structs = re.findall(r"typedef struct \w* ?\{ (.*?) \} (\w+);", text)
    assert len(structs) == text.count("typedef struct")
    return [f"{name}: {members}" for members, name in structs] + re.findall(r'__asm__\("(\w+)"\)', text)


def main(soname, *flags):
    record = HERE / f"{soname}.txt"
    recorded, current = record.read_text().splitlines() if record.exists() else [], declarations()
    if changed := [line for line in recorded if line not in current]:
        sys.exit("\n".join([f"These have changed, so {soname} needs a new number. See CONTRIBUTING.md.", *changed]))
    if flags == ("--record",):
        record.write_text("".join(line + "\n" for line in current))
    elif new := [line for line in current if line not in recorded]:
        sys.exit("\n".join([f"These are new. Run: python3 {sys.argv[0]} {soname} --record", *new]))


main(*sys.argv[1:])
