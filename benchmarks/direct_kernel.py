"""Runs in a sandbox: times `1+1` on ipykernel, from Jupyter's own client, with nothing between."""

import sys
import time

from jupyter_client.manager import start_new_kernel

# As Workcell starts it. Writing the history would make this kernel the slower one.
manager, client = start_new_kernel(extra_arguments=["--HistoryManager.enabled=False"])
for _ in range(int(sys.argv[1])):
    messages = []
    started = time.perf_counter()
    client.execute_interactive("1+1", allow_stdin=False, output_hook=messages.append)
    print(time.perf_counter() - started)
    if not any(each["content"].get("data") == {"text/plain": "2"} for each in messages):
        sys.exit("The cell gave another value.")
manager.shutdown_kernel(now=True)
