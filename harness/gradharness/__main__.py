import sys

from gradharness.cli.main import main

sys.exit(main())
