"""Any text as LaTeX that prints it, and about how wide it is then."""

import re
import unicodedata

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_MATH = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True))
_MATH |= {"±": "pm", "×": "times", "∞": "infty", "≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "ℓ": "ell"}
_ESCAPES = {
    **{character: "\\" + character for character in "&%#_{}"},
    **{character: f"$\\{name}$" for character, name in _MATH.items()},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": "{}`"},
    **{"–": "--", "−": "$-$", '"': r"\symbol{34}"},
    "$": r"\symbol{36}",  # \$ comes from a font that a small TeX installation has only as Type 3
}
# In points, at 8 pt: the widest of each class in Computer Modern, which is wider than Times.
_WIDTHS = {" .,:;!'il[]|": 2.9, "fjrst()-I": 3.4, "0123456789/acegovxyzkq$*": 4.5, "bdhnpu_SJ": 4.8, "mMW%&@": 8.8}
_WIDTH = {character: width for characters, width in _WIDTHS.items() for character in characters}
_OTHER_WIDTH = 6.7


def escape(text: str, room: float = float("inf")) -> str:
    """A word that is wider than `room` points may break: after punctuation if that is enough, or else anywhere."""

    def pieces(word: str) -> list[str]:
        if width(word) <= room:
            return [word]
        parts = re.findall(r"[^/_.,=:-]+[/_.,=:-]?|.", word)
        return [piece for part in parts for piece in ([part] if width(part) <= room else part)]

    words = unicodedata.normalize("NFC", text).split()
    return " ".join(r"\allowbreak{}".join(map(_escaped, pieces(word))) for word in words)


def width(text: str) -> float:
    """In points, at 8 pt. It errs on the wide side."""
    return sum(_WIDTH.get(character, 8 if ord(character) > 0x2000 else _OTHER_WIDTH) for character in text)


def comment(text: str) -> str:
    return "% " + " ".join(text.splitlines())


def _escaped(word: str) -> str:
    printable = "".join(character for character in word if character.isprintable())
    return "".join(
        _ESCAPES.get(character, character) + "{}" * (character == following == "-")
        for character, following in zip(printable, printable[1:] + " ", strict=False)
    )
