"""Any text as ASCII that pdflatex sets as typed, with no package, in the OT1 or T1 encoding.

A character that LaTeX's standard fonts lack is shown by its code point, as in [U+4E2D].
"""
# ruff: noqa: RUF001

import re
import unicodedata


def _commands(characters: str, names: str, pattern: str = r"{\%s}") -> dict[str, str]:
    return {c: pattern % name for c, name in zip(characters, names.split(), strict=True)}


_MATH = r"\ensuremath{\%s}"
_CHARACTERS = (
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # which a row's end would take for its argument
    | {'"': r"\texttt{\char34}"}
    | _commands(
        "\\~^<>|`'",
        "backslash asciitilde asciicircum less greater bar asciigrave quotesingle",
        r"\text%s{}",
    )
    | _commands("ßæÆœŒøØłŁıĳĲ", "ss ae AE oe OE o O l L i ij IJ")
    | _commands(
        "ðÐþÞđĐŋŊ«»„‚",
        "dh DH th TH dj DJ ng NG guillemotleft guillemotright quotedblbase quotesinglbase",
        r"{\fontencoding{T1}\selectfont\%s}",
    )
    | _commands(
        "–—‘’“”¡¿§¶†‡•·°‰€£¥¢©®⁄",
        "endash emdash quoteleft quoteright quotedblleft quotedblright exclamdown questiondown "
        "section paragraph dagger daggerdbl bullet periodcentered degree perthousand euro "
        "sterling yen cent copyright registered fractionsolidus",
        r"{\text%s}",
    )
    | _commands(
        "≤≥⩽⩾≠≈≡∼±∓×÷∞√∑∂∆∈←→↔↑↓¬",
        "leq geq leq geq neq approx equiv sim pm mp times div infty surd Sigma partial Delta in "
        "leftarrow rightarrow leftrightarrow uparrow downarrow neg",
        _MATH,
    )
    | _commands(
        "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ",
        "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
        "varsigma sigma tau upsilon varphi chi psi omega "
        "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
        _MATH,
    )
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο‐", "ABEZHIKMNOPTXo-", strict=True))
    | {"−": r"\ensuremath{-}", "′": r"\ensuremath{'}"}
)
_ACCENTS = _commands(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0326\u0327",
    "` ' ^ ~ = u . \" r H v d textcommabelow c",
    r"\%s",
) | {"\u0328": r"\UseTextAccent{T1}{\k}"}
_SCRIPTS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}


def escape(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # TeX would join -- and ,, into one sign.


def _character(character: str) -> str:
    if character in _CHARACTERS:
        return _CHARACTERS[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    composed = _accented(character) or _spelt_out(character)
    return composed if composed and "{[}U+" not in composed else f"{{[}}U+{ord(character):04X}{{]}}"


def _accented(character: str) -> str:
    """A letter under its accents, or nothing if the character is not that."""
    base, *accents = list(unicodedata.normalize("NFD", character))
    if not accents or not set(accents) <= set(_ACCENTS):
        return ""
    letter = _character(base)
    if letter.startswith(r"\ensuremath"):
        return rf"\ensuremath{{\acute{{{letter}}}}}" if accents == ["\u0301"] else ""
    for accent in sorted(accents, key=unicodedata.combining, reverse=True):  # Those above first.
        letter = f"{_ACCENTS[accent]}{{{letter}}}"
    return letter


def _spelt_out(character: str) -> str:
    """The plainer characters that Unicode gives for it, such as mu for the micro sign."""
    plain = unicodedata.normalize("NFKC", character)
    style = unicodedata.decomposition(character).partition(" ")[0]
    if plain == character:
        return ""
    if style == "<fraction>":
        return r"\ensuremath{{\frac{{{}}}{{{}}}}}".format(*plain.split("\N{FRACTION SLASH}"))
    spelt = "".join(map(_character, plain))
    return f"{_SCRIPTS[style]}{{{spelt}}}" if style in _SCRIPTS else spelt
