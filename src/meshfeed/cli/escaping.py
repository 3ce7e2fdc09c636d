"""Keeps users' text from acting on a terminal or a page."""


def printable(text: str) -> str:
    """The text with control, bidirectional and other invisible characters spelled as in Python."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
