"""The commands and their flags. The code behind a command is imported only when it runs, so `--help` is quick."""
