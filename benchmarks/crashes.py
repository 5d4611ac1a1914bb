"""Kill real runs at seeded random moments, and check every effect.

python benchmarks/crashes.py [KILLS] [FIRST_SEED]
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.crashes import crash_and_resume
from support.project import Project
from support.server import ModelServer

wanted = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
kills = 0
for runs, seed in enumerate(itertools.count(first_seed), 1):
    with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
        os.environ["ONYX_HOME"] = f"{folder}/home"
        (workspace := Path(folder, "project")).mkdir()
        project = Project(workspace)
        try:
            kills += crash_and_resume(project, server.configure(f"{folder}/home"), seed, kills=20)
        finally:
            project.close()
            print(f"seed {seed}: {kills} kills so far", file=sys.stderr)
    if kills >= wanted:
        print(f"kills with every check passed: {kills} in {runs} runs")
        break
