"""`python -m mrc_ds` is the `mrc-ds` command."""

from mrc_ds.cli import main

if __name__ == "__main__":
    main()
