"""What `scripts/gpu_check.sh` runs. See docs/performance.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
