"""Run every benchmark of speed and memory, each in a process of its own, on an otherwise idle machine."""

import subprocess
import sys

SPEED = (
    "scan",
    "commands",
    "single_cell",
    "files",
    "estimators",
    "calibration_speed",
    "sweep",
    "continuous_speed",
    "calls",
)

failed = []
for name in SPEED:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
