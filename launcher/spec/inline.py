"""`--hosts`: the lines of a resource file, in one argument."""

import re

# A quote that is never closed takes the rest, or each later one would be searched to the end again.
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"?|'[^']*'|\S)+""")
_GOES_ON = re.compile(r"[\w-]+=|spare$|[0-9]+([-,][0-9]+)*,?$")


class InlineHosts(str):
    """Stands where the path of a resource file would."""

    def as_lines(self) -> str:
        """Each word begins a line, unless it is a setting, `spare`, or more of the GPU ids."""
        text = ""
        for word in _WORD.findall(self):
            separator = " " if _GOES_ON.match(word) else "\n"
            text += separator + word
        return text.strip()
