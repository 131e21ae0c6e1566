import sys

from fp8pass.cli import main

if __name__ == "__main__":
    sys.exit(main())
