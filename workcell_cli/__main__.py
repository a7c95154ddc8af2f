import sys

from workcell_cli.main import main

sys.exit(main())
