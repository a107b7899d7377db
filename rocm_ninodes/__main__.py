"""`python -m rocm_ninodes`"""

import sys

from .cli import main

sys.exit(main())
