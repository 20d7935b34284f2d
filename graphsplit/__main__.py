import sys

from graphsplit.viewer.cli import main

sys.exit(main())
