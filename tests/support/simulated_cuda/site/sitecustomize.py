"""Python imports this as it starts, if its folder is on PYTHONPATH. `Machine.environment` puts it there."""

import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))
try:
    from seqshard.cli.common import quick_imports

    with quick_imports():
        from tests.support.simulated_cuda import Machine, counts, install, machine

        install(Machine.from_environment())
    if folder := os.environ.get(machine.COUNTS_VARIABLE):
        counts.save_at_exit(Path(folder))
except Exception:  # Python would go on, without the device
    traceback.print_exc()
    os._exit(1)
