import sys

from qwen4exp.cli import main

sys.exit(main())
