"""Takes out of generated stubs the checks that refuse any runtime older than their generator.

What is left is what protobuf 5.26 and grpcio 1.63 generate. `make test-lowest` runs it on the
oldest runtimes that pyproject.toml allows.
"""

import re
import sys
from pathlib import Path

MESSAGE_CHECKS = [
    r"^from google\.protobuf import runtime_version as _runtime_version\n",
    r"^_runtime_version\.ValidateProtobufRuntimeVersion\(.*?^\)\n",
]
SERVICE_CHECKS = [
    r"^import warnings\n",
    r"^GRPC_GENERATED_VERSION = .*?^    \)\n",
    r"^    server\.add_registered_method_handlers\(.*?\n",  # optional, and new in grpcio 1.64
]

for name in sys.argv[1:]:
    path = Path(name)
    text = path.read_text()
    for pattern in SERVICE_CHECKS if name.endswith("_grpc.py") else MESSAGE_CHECKS:
        text = re.sub(pattern, "", text, count=1, flags=re.MULTILINE | re.DOTALL)
    path.write_text(text)
