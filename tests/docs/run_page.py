"""Runs what pages of the manual show, each in a new folder, and checks their links: run_page.py PREFIX PAGE...

A page's blocks are taken in order. After the language, a fence may say:
  title="main.c"       the block is saved as that file
  untested="reason"    it is not run, as for a benchmark or an install
Otherwise `sh` runs in bash, `python` in the page's one interpreter, `json` has to parse, and `text` is left alone.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"(?ms)^( *)```(\w*)([^\n]*)\n(.*?)^\1```$")


def broken_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text())) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            yield f"{path}#{anchor}"


def run(page):
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        indent, language, words, code = block.groups()
        code, place = re.sub(f"(?m)^{indent}", "", code), f"{page}:{text.count(chr(10), 0, block.start()) + 1}"
        print(place, language, words, flush=True)
        if title := re.search(r'title="(.+?)"', words):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(code)
        elif re.search(r'untested=".+"', words) or language == "text":
            continue
        elif language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
        elif language == "python":
            exec(compile(code, place, "exec"), names)
        elif language == "json":
            json.loads(code)
        else:
            sys.exit(f"{place}: nothing would test this block; give it a title, and a command that uses it")


def main():
    prefix, *pages = (Path(word).resolve() for word in sys.argv[1:])
    variables = dict(os.environ)
    for page in pages:
        if broken := list(broken_links(page)):
            sys.exit(f"{page}: broken links: {', '.join(broken)}")
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("prefix").symlink_to(prefix)
            path = f"{folder}/prefix/bin:{Path(sys.executable).parent}:{variables['PATH']}"
            os.environ.update(
                PATH=path, CMAKE_PREFIX_PATH=f"{folder}/prefix", PKG_CONFIG_PATH=f"{folder}/prefix/lib/pkgconfig"
            )
            run(page)


if __name__ == "__main__":
    main()
