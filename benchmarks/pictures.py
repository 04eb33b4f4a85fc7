"""Draws the README's picture from a real chat. It needs tmux, Pillow and the DejaVu fonts."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

DOCS = Path(__file__).parent.parent / "docs"
CELL_WIDTH = 12
CELL_HEIGHT = 24
MARGIN = 20
BACKGROUND = (26, 27, 30)
CHAT = [
    "kvchat chat --seed 3",
    "Write a Python function that checks for a palindrome. Code only.",
    "/strategy block-mask-sliced",
    "Give one test for it. Code only.",
    "/cache",
]


def record(lines: list[str], columns: int, folder: str) -> str:
    """Types each line into a shell once it waits for one. Returns the screen, with its escapes."""

    def tmux(*arguments: str) -> str:
        command = ["tmux", "-S", f"{folder}/socket", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def wait_for_prompt() -> None:
        time.sleep(1)
        while tmux("capture-pane", "-p").split()[-1:] not in (["$"], [">"]):
            time.sleep(1)

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = shlex.join(["env", "PS1=$ ", f"PATH={path}", f"KVCHAT_HOME={folder}", "sh"])
    tmux("new-session", "-d", "-x", str(columns), "-y", "60", "-c", folder, shell)
    try:
        for line in lines:
            wait_for_prompt()
            tmux("send-keys", "-l", f"{line}\r")
        wait_for_prompt()
        return tmux("capture-pane", "-p", "-e")
    finally:
        tmux("kill-server")


def draw(screen: str, path: Path) -> None:
    lines = list(Text.from_ansi(screen).split("\n"))
    while lines[-1].plain.strip() in ("", "$", ">"):
        lines.pop()
    size = (max(map(len, lines)) * CELL_WIDTH + 2 * MARGIN, len(lines) * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, BACKGROUND)
    font = ImageFont.truetype("DejaVuSansMono.ttf", 20)
    console = Console()
    for row, line in enumerate(lines):
        for column, character in enumerate(line.plain):
            style = line.get_style_at_offset(console, column)
            colour = style.color.get_truecolor(MONOKAI) if style.color else MONOKAI.foreground_color
            fill = tuple(part * 2 // 3 if style.dim else part for part in colour)
            place = (MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT)
            ImageDraw.Draw(image).text(place, character, fill, font)
    image.quantize(64).save(path, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        draw(record(CHAT, 84, scratch), DOCS / "chat.png")
