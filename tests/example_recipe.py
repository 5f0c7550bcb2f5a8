"""The recipe `brighten`, executed from its listing in docs/architecture.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).parent.parent / "docs" / "architecture.md"
(_SOURCE,) = re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.DOTALL)
exec(_SOURCE)
