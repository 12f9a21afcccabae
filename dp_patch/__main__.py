"""``python -m dp_patch``."""

from dp_patch._activation.command_line import main

if __name__ == "__main__":
    main()
