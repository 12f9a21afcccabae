"""``python -m dp_patch``."""

from dp_patch._command_line import main

if __name__ == "__main__":
    main()
