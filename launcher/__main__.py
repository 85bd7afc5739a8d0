from launcher.cli.main import entry

entry()
