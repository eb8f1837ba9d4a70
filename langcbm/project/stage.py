"""The module that the first release's pipelines/run executes. It stops `dvc repro` with advice."""

import sys

if __name__ == "__main__":
    sys.exit(
        "Error: This project was created by an earlier release of LangCBM. Run `langcbm upgrade` "
        "in it, and then this command again. The upgrade keeps your data, settings and edits."
    )
