"""Do with a failure's text what its reader would: paste the fixes into the model's file."""

import re
import sys
import textwrap
import types
from itertools import count

_FILE_NUMBERS = count()


def load(source, folder):
    """A module that has a file, as a user's has."""
    path = folder / f"pasted_model_{next(_FILE_NUMBERS)}.py"
    path.write_text(source, encoding="utf-8")
    # The export of older torch releases imports it by name.
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def pasted(text, source):
    """`source` has to end with the line that makes `model`."""
    paragraph = textwrap.dedent(re.search(r"  Tried.*?:\n(.*?\n) +The float", text, re.S)[1])
    changes, _, definitions = paragraph.partition("It needs this below your imports:\n")
    for removed, added in re.findall(r"((?:^- .*\n)+)((?:^\+ .*\n)+)", changes, re.M):
        before, after = (re.sub(r"^[-+] ", "", each, flags=re.M) for each in (removed, added))
        margin = re.search(rf"^( *){re.escape(before.splitlines()[0].strip())}$", source, re.M)[1]
        assert source.count(textwrap.indent(before, margin)) == 1
        source = source.replace(textwrap.indent(before, margin), textwrap.indent(after, margin))
    layers = re.findall(r"^    class .*\n(?:(?:    .*)?\n)+", changes, re.M)
    imports, _, rest = source.partition("\n\n")
    return "\n".join([imports, textwrap.dedent(definitions), rest, *map(textwrap.dedent, layers)])
