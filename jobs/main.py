"""Entry script for `ray job submit -- python main.py run ...`, with distpack's arguments."""

import sys

from distpack.cli import main

sys.exit(main())
