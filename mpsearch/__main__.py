"""The entry point. It imports nothing before it can handle Ctrl-C."""

import sys


def main() -> None:
    try:
        from mpsearch.cli.main import main as run

        run()
    except KeyboardInterrupt:
        sys.stderr.write("Error: Interrupted.\n")
        sys.exit(130)


if __name__ == "__main__":
    main()
