"""`python -m flows`, which a Ray job uses in place of the installed command."""

from flows.cli import main

if __name__ == "__main__":
    main()
