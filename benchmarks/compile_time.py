"""How normkiln-gen's time grows with a formula: compile_time.py NORMKILN_GEN [its flags, such as --dtypes f32]."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import cpu_clock, print_head, print_machine, print_row

# Each is two operations on the value before.
STEPS = "({v} * w + x)", "gelu({v} + w)"
SIZES, STEPS_IN_LINE = (20, 200, 2000, 4096), 4


def op_file(step: str, operations: int) -> str:
    """The operations end in an RMSNorm with a weight."""
    lines = ["v0 = x"]
    for left in range(operations // 2 - 1, 0, -STEPS_IN_LINE):
        value = f"v{len(lines) - 1}"
        for _ in range(min(left, STEPS_IN_LINE)):
            value = step.format(v=value)
        lines.append(f"v{len(lines)} = {value}")
    lines.append(f"y = rms_norm(v{len(lines) - 1}, eps) * w")
    inputs = {"x": "element", "w": "column", "eps": "scalar"}
    return json.dumps({"version": 1, "name": "chain", "inputs": inputs, "formula": lines, "outputs": {"y": "element"}})


def seconds(text: str, command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "op.json").write_text(text)
        words = [*command, f"{folder}/op.json", "--output", f"{folder}/libchain.a"]
        return (
            cpu_clock(lambda: subprocess.run(words, env=os.environ | {"NORMKILN_CACHE_DIR": ""}, check=True), 1) / 1e6
        )


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print_machine(f"cores: {os.cpu_count()}")
    print_head(["Step"], [f"{size} operations" for size in SIZES])
    for step in STEPS:
        print_row(f"`{step.format(v='v')}`", *(f"{seconds(op_file(step, size), sys.argv[1:]):.0f} s" for size in SIZES))


if __name__ == "__main__":
    main()
