"""`python -m onyx_vm` is the `onyx` command."""

import sys

from onyx_vm.cli import main

sys.exit(main())
