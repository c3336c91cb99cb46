import sys
from pathlib import Path

from compressed_optim.cli.launch.local import run_local_rank

sys.exit(run_local_rank(Path(sys.argv[1]), int(sys.argv[2])))
