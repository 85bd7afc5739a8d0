"""The links, resource files and commands in the manual are valid."""

import re
import shlex

from support import ROOT
from support.manual import PAGES, README, blocks, page

from launcher.cli.command_list import COMMANDS
from launcher.cli.commands import watch
from launcher.cli.commands.run import make_parser
from launcher.hosts.dialing import parse_hosts


def test_every_resource_file_in_the_docs_is_valid():
    files = blocks("resources", *PAGES)
    assert len(files) >= 4 and all(parse_hosts(text, "docs") for text in files)


def test_every_launch_command_in_the_docs_has_real_options():
    text = "".join(blocks("(?:sh|bash)", *PAGES)) + page("other-launchers").read_text().replace("`", "\n")
    commands = [
        shlex.split(line, comments=True) for line in re.findall(r"(?m)(?:^|\(|exec )launch (.*)", text)
    ]
    launches = [words for words in commands if words[0] not in COMMANDS]
    assert len(launches) > 10
    for words in launches:
        ours, script = make_parser().split(words)
        assert make_parser().parse_args(ours).dry_run or script
    for words in (words for words in commands if words[0] == "watch"):
        ours, _ = watch.make_parser().split(words[1:])
        watch.make_parser().parse_args(ours)


def test_links_lead_somewhere():
    for source in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / path if path else source
            assert target.exists(), (source, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_leads_to_the_index_and_the_index_to_every_page():
    assert "(docs/README.md)" in README.read_text()
    index = page("README").read_text()
    unlisted = [each.name for each in ROOT.glob("docs/*.md") if f"({each.name})" not in index]
    assert unlisted == ["README.md"]
