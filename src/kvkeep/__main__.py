"""`python -m kvkeep` is the `kvkeep` command."""

from kvkeep.cli.app import main

main()
