import sys

from autotest.cli.main import main

sys.exit(main())
