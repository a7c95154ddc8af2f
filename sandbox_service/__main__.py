import sys

from sandbox_service.main import main

sys.exit(main(sys.argv[1:]))
