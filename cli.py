"""Run the command line from a checkout: `python cli.py train --arch residual25`."""

from toolkit.commands import main

if __name__ == "__main__":
    main()
