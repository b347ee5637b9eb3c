import sys

from autotest._cli.main import main

sys.exit(main())
