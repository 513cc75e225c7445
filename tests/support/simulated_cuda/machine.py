"""What is simulated, and how a process tells its children."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "SIMULATED_CUDA"
COUNTS_VARIABLE = "SIMULATED_CUDA_COUNTS"
INTERPRETER = {"TRITON_INTERPRET": "1"}
_NAMES = {
    (7, 0): "Tesla V100-SXM2-32GB",
    (7, 5): "Tesla T4",
    (8, 0): "NVIDIA A100-SXM4-80GB",
    (8, 9): "NVIDIA L40S",
    (9, 0): "NVIDIA H100 80GB HBM3",
    (10, 0): "NVIDIA B200",
}


@dataclass(frozen=True)
class Machine:
    devices: int = 8
    """How many each process sees."""
    capability: tuple[int, int] = (9, 0)

    @property
    def device_name(self):
        return _NAMES.get(self.capability, "Simulated GPU")

    def environment(self, counts=None):
        """Every Python process with these variables has this machine, and leaves its counts in the folder `counts`."""
        paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**INTERPRETER, VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(paths)}
        return variables | ({COUNTS_VARIABLE: str(Path(counts).resolve())} if counts else {})

    @classmethod
    def from_environment(cls):
        fields = json.loads(os.environ[VARIABLE])
        return cls(fields["devices"], tuple(fields["capability"]))
