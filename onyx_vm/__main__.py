"""`python -m onyx_vm` is the `onyx` command."""

import os
import sys

from onyx_vm.cli import main

# Python puts the current folder first, where a command's `json.py` would stand in for the library.
if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]
sys.exit(main())
