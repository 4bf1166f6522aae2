"""The manual's pages, and the code in them."""

import re

from tests.support.runs import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The model of the examples that run on a CPU."""
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)


def script_of(name):
    """What a reader of the page types. A Python block that opens with a file's name is saved as that file."""
    parts = []
    for language, code in BLOCK.findall(PAGES[name].read_text()):
        if language == "bash":
            parts.append(code)
        elif language == "python":
            file = re.match(r"# (\w+\.py)\n", code)
            command = f"cat > {file[1]}" if file else "python -"
            parts.append(f"{command} <<'END_OF_BLOCK'\n{code}END_OF_BLOCK\n")
    return "".join(parts)
