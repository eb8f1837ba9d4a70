import langcbm
from langcbm.pipeline.tracking.promotion import promote_version


def test_promote_version_moves_alias_and_reports_rollback_command(register_version):
    first, second = (
        f"(content hash {register_version(score).content_hash[:12]})" for score in (0.8, 0.9)
    )

    assert (
        promote_version("cells", 1)
        == f"cells/1 {first} is now the champion. There was none before."
    )
    assert promote_version("cells", 1) == f"cells/1 {first} was already the champion."
    running = langcbm.load("models:/cells@champion")

    assert promote_version("cells", 2) == (
        f"cells/2 {second} is now the champion, in place of version 1 {first}. "
        "To roll back: langcbm promote cells 1"
    )
    assert langcbm.load("models:/cells@champion").version == "cells/2"
    assert running.version == "cells/1"
