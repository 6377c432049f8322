"""``python -m mijax`` is the ``mijax`` command."""

from mijax.cli.main import main

if __name__ == "__main__":
    main()
