"""Run a script as it is, over the CPU stand-ins if there is no GPU: python -m tests.support.run_script SCRIPT ..."""

import runpy
import sys

from tests.support import libraries

if __name__ == "__main__":
    libraries.set_up()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
