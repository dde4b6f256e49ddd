"""Runs benchmarks, and writes what each prints into the manual: `python -m benchmarks [NAME ...]`.

A page shows the figures of NAME between the lines `<!-- NAME -->` and `<!-- end -->`.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SLOT = re.compile(r"(?<=^<!-- )([\w.]+) -->\n.*?^<!-- end -->", re.MULTILINE | re.DOTALL)
ARGUMENTS = {"peers": ["docs/images/peers.png"]}
LAUNCHERS = {"ranks": [str(Path(sys.executable).with_name("mpiexec")), "-n", "2"]}


def refreshed(slot: re.Match[str]) -> str:
    name = slot[1]
    if sys.argv[1:] and name not in sys.argv[1:]:
        return slot[0]
    command = [*LAUNCHERS.get(name, []), sys.executable, "-m", f"benchmarks.{name}"]
    text = subprocess.check_output(command + ARGUMENTS.get(name, []), cwd=ROOT, text=True)
    text = re.sub(r"^\[Taichi\].*\n", "", text, flags=re.MULTILINE).strip()
    print(f"## {name}\n\n{text}\n", flush=True)
    return f"{name} -->\n\n{text}\n\n<!-- end -->"


if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/*.md")):
        page.write_text(SLOT.sub(refreshed, page.read_text("utf-8")), "utf-8")
