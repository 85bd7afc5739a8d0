"""`launch wait`."""

from launcher.cli import live, terminal
from launcher.cli.parser import run_parser
from launcher.record.runs import find_run


def main(words: list[str]) -> int:
    parser = run_parser("wait", "Wait for a run to end, show its verdict, and exit with its code.")
    run = find_run(parser.parse_args(words).run)
    report = live.await_end(run)
    terminal.say_closing_words(report, run.folder.file("logs"))
    return int(report["exit_code"])
