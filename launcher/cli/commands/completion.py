"""`launch completion`."""

import argcomplete

from launcher.cli.parser import Parser

_DESCRIPTION = """\
Print the code for tab completion. For bash, add this line to ~/.bashrc:
  eval "$(launch completion bash)\""""


def main(words: list[str]) -> int:
    parser = Parser("launch completion", _DESCRIPTION)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["launch"], shell=parser.parse_args(words).shell))
    return 0
