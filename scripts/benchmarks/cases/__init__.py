"""What is measured. `harness/presets.py` lists each case with its function and sizes."""
