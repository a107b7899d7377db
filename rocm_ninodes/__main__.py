"""`python -m rocm_ninodes`. An embedded Python does not look in the current folder, so this also runs as a file."""

import os
import runpy
import sys

if __package__:
    from .cli import main

    sys.exit(main())

folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [os.path.dirname(folder), *(entry for entry in sys.path if entry != folder)]
runpy.run_module(os.path.basename(folder), run_name="__main__")
