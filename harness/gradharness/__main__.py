import sys

from gradharness.cli import main

sys.exit(main())
