"""`python -m esopt`, the same as the `esopt` command."""

from esopt.launch.cli import main

main()
