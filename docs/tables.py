"""Rewrites the generated parts of the README and the manual: `python docs/tables.py`.

A page marks one as `<!-- generated: NAME ARGUMENT ... -->` and `<!-- end -->`, and the function
`render_NAME` in `generators/` fills it, from the presets' metadata and `benchmarks/results/`.
"""

import re
from pathlib import Path

from generators.common import GENERATORS, ROOT

_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def render_blocks(text: str) -> str:
    """Return `text` with each generated block replaced by its generator's output."""

    def render_block(block: re.Match[str]) -> str:
        name, *arguments = block[2].split()
        return f"{block[1]}\n{GENERATORS[name](*arguments)}\n\n{block[3]}"

    return _BLOCK.sub(render_block, text)


if __name__ == "__main__":
    for page in list_pages():
        old_text = page.read_text("utf-8")
        new_text = render_blocks(old_text)
        if new_text != old_text:
            page.write_text(new_text, "utf-8")
            print(f"Rewrote {page.relative_to(ROOT)}")
