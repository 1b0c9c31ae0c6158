"""Takes the command line of the `run_qa.py` example of transformers, with its meanings and defaults."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts a script's folder first on the path, where our modules would shadow other packages.
    package = Path(__file__).resolve().parent
    sys.path[:] = [str(package.parent) if Path(entry).resolve() == package else entry for entry in sys.path]

    from mrc_ds.cli.run_qa import main

    main()
