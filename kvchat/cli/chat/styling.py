"""Styled text for the parts of Markdown: spans, code and tables. HTML, entities and brackets stay as written."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from markdown_it import MarkdownIt
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich import box
from rich.console import Console, JustifyMethod
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "escape"]).disable("text_join")
_SPAN_STYLES = {"em": "italic", "strong": "bold", "s": "strike"}
_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own sixteen colours
_LONGEST_OPEN_CODE = 3000
_DELIMITER_CELL = re.compile(r":?-+:?")
# Only stars that plainly stand around words are emphasis. Markdown would also take those of a*b*c, *.c and int *p.
_STAR = "\x01"  # hides one from the parser; the source has no control characters
# Markdown takes no stars between punctuation and a letter, which is common in scripts without spaces. This pads them.
_PAD = "\x02"
_WIDE_MARKS = "\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f\u201c\u201d"
_STRONG = re.compile(
    rf"(?:(?<![A-Za-z0-9/)\]{_STAR}]){_STAR * 2}|(?<!{_STAR}){_STAR * 2}(?=[\u3000-\uffff]))"
    rf"(?![\s/]).+?(?<![\s/]){_STAR * 2}(?!{_STAR})"
)
_SLANTED = re.compile(
    rf"(?<![A-Za-z0-9/)\]{_STAR}]){_STAR}[\"({_WIDE_MARKS}]?\w(?:[^{_STAR}]*\w)?[.!?:\"){_WIDE_MARKS}]*{_STAR}"
    rf"(?![A-Za-z0-9_/{_STAR}])"
)
_CELL = re.compile(r"\|((?:`[^`]*`|\\\||[^|])*)")


def _shown_stars(found: re.Match[str], count: int) -> str:
    return "*" * count + _PAD + found[0][count:-count] + _PAD + "*" * count


def inline(source: str, colours: bool) -> Text:
    text = Text()
    styles: list[str] = []
    # Hide every star from the parser, then bring back those that are emphasis.
    marked = source.replace("*", _STAR)
    marked = _STRONG.sub(partial(_shown_stars, count=2), marked)
    marked = _SLANTED.sub(partial(_shown_stars, count=1), marked)
    for token in _PARSER.parseInline(marked)[0].children or ():
        shown = token.content
        style = ""
        if token.markup in ("_", "__"):  # far more often a name than emphasis
            shown = token.markup
        elif token.nesting:
            styles = [*styles, _SPAN_STYLES[token.tag]] if token.nesting > 0 else styles[:-1]
        elif token.type == "code_inline":
            shown, style = (shown, "cyan") if colours else (token.markup + shown + token.markup, "")
        elif token.type == "text_special" and shown not in "`|":  # C:\_old and \(x\) need their backslashes
            shown = token.markup
        text.append(shown.replace(_STAR, "*").replace(_PAD, ""), " ".join([*styles, style]).strip())
    return text


@lru_cache(maxsize=32)
def _lexer(language: str) -> Lexer:
    try:
        lexer: Lexer = get_lexer_by_name(language.partition(" ")[0])
    except ClassNotFound:
        lexer = TextLexer()
    return lexer


@dataclass(frozen=True)
class Highlighter:
    """Lexes a line at a time. Earlier lines are kept only while a string or comment in them is still open."""

    language: str
    open_code: str = ""

    def highlight(self, piece: str, ends_line: bool) -> tuple["Highlighter", Text]:
        code = f"{self.open_code}{piece}\n"
        text = Text(piece)
        still_open = False
        for start, kind, value in _lexer(self.language).get_tokens_unprocessed(code):
            if (stop := start + len(value) - len(self.open_code)) > 0:
                text.stylize(_THEME.get_style_for_token(kind), max(stop - len(value), 0), stop)
            still_open = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
        kept = (code if ends_line else code[:-1]) if still_open and len(code) < _LONGEST_OPEN_CODE else ""
        return replace(self, open_code=kept), text


def _alignment(delimiter: str) -> JustifyMethod:
    """From a cell of the row under the header, such as `:--:`."""
    if not delimiter.endswith(":"):
        return "left"
    return "center" if delimiter.startswith(":") else "right"


def table_rows(lines: tuple[str, ...], terminal: Console, width: int) -> list[Text]:
    """Empty if the lines make no table, or none that fits."""
    rows = [[cell.strip() for cell in _CELL.findall(line.strip().removesuffix("|"))] for line in lines]
    columns = max(map(len, rows))
    if len(rows) < 2 or not rows[1] or not all(map(_DELIMITER_CELL.fullmatch, rows[1])) or columns * 8 > width:
        return []
    header, *body = ([inline(cell, not terminal.no_color) for cell in row] for row in (rows[0], *rows[2:]))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, border_style="dim")
    for index in range(columns):
        marks = rows[1][index] if index < len(rows[1]) else ""
        table.add_column(header[index] if index < len(header) else "", justify=_alignment(marks), overflow="fold")
    for cells in body:
        table.add_row(*cells)
    drawn = terminal.render_lines(table, terminal.options.update_width(width), pad=False)
    return [Text.assemble(*((each.text, each.style or "") for each in row)) for row in drawn]
