import sys

from workcell.testing.main import main

sys.exit(main(sys.argv[1:]))
