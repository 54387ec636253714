"""Names in messages."""

from collections.abc import Collection


def printable(text: str) -> str:
    """The text with escapes for the characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the known names, if any is near."""
    import difflib  # Here, so that loading a model does not wait for it.

    folded = name.casefold()
    same = [other for other in known if folded in (other.casefold(), other.casefold().rpartition("/")[2])]
    nearest = same[:3] or difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
