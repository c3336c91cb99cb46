import sys

from compressed_optim.cli import main

sys.exit(main())
