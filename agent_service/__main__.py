import sys

from agent_service.main import main

sys.exit(main(sys.argv[1:]))
