import html


def plain(markdown):
    """Resolve character references, and remove the padding of table cells."""
    return html.unescape(markdown).replace("\N{EM SPACE}\N{WORD JOINER}", "")
