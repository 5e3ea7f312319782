"""Keep users' text as text in plots."""


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which matplotlib would parse the text as mathematics."""
    return text.replace("$", r"\$")
