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
    """Paste what the terminal shows. `source` has to end with the line that makes `model`."""
    paragraph = textwrap.dedent(re.search(r"  Tried.*?:\n(.*?\n) +The float", text, re.S)[1])
    changes, *definitions = re.split(r"It needs this below .*:\n", paragraph)
    lines = [
        [re.sub(r"^[-+] ", "", each, flags=re.M) for each in pair]
        for pair in re.findall(r"((?:^- .*\n)+)((?:^\+ .*\n)+)", changes, re.M)
    ]
    classes = re.findall(r"^    class .*\n(?:(?:    .*)?\n)+", changes, re.M)
    return edited(source, lines, map(textwrap.dedent, definitions), map(textwrap.dedent, classes))


def edited(source, lines, definitions, classes):
    """`lines` has pairs of what is replaced and what replaces it."""
    for before, after in lines:
        margin = re.search(rf"^( *){re.escape(before.splitlines()[0].strip())}$", source, re.M)[1]
        before, after = (f"\n{textwrap.indent(x, margin).rstrip()}\n" for x in (before, after))
        assert source.count(before) == 1
        source = source.replace(before, after)
    imports, _, rest = source.partition("\n\n")
    return "\n".join([imports, *definitions, rest, *classes])


def with_pastes(source, pastes):
    return edited(
        source,
        [(paste.replaces, paste.code) for paste in pastes if paste.replaces],
        [each for paste in pastes for each in paste.definitions],
        [paste.code for paste in pastes if not paste.replaces],
    )
