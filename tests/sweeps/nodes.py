"""Runs one node of a Ray cluster on loopback until killed: nodes.py HOME RESOURCES [HEAD]."""

import json
import signal
import sys
from pathlib import Path

from gearsweep.scheduling.ray_head import start_node

if __name__ == "__main__":
    home, resources, *head = sys.argv[1:]
    address = start_node(
        Path(home), num_cpus=1, gcs_address=next(iter(head), None), **json.loads(resources)
    )
    Path(home, "address.partial").write_text(address)
    Path(home, "address.partial").rename(Path(home, "address"))
    signal.pause()
