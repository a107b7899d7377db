"""The texts in which ComfyUI keeps a workflow, in every picture and animation format that it saves."""

import io
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from ..errors import NinodesError
from ..text import check_size

PNG = b"\x89PNG\r\n\x1a\n"
KEYWORDS = ("workflow", "prompt")
"""ComfyUI stores the UI format under the first and the API format under the second."""
MAX_TEXT = 64 << 20
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"comf")
Texts = dict[str, bytes]


def reader_of(head: bytes) -> Callable[[BinaryIO, str], Texts] | None:
    """What finds the texts in a file that starts so, if it is a picture or an animation."""
    readers = {
        rb"\x89PNG\r\n\x1a\n": _png,
        rb"RIFF....WEBP": _webp,
        rb"v/1\x01": _exr,
        rb"(\xef\xbb\xbf)?\s*<(svg|\?xml)": _svg,
        rb"\x1aE\xdf\xa3": lambda file, name: _video(file, name, "matroska"),
        rb"....ftyp": lambda file, name: _video(file, name, "mp4"),
    }
    return next((read for start, read in readers.items() if re.match(start, head, re.DOTALL)), None)


def with_workflows(png: bytes, name: str, workflows: Mapping[str, Any]) -> bytes:
    """A PNG with other workflows in it. Every other chunk stays byte for byte."""
    from PIL.PngImagePlugin import putchunk  # saving the picture again would cut 16 bits to 8

    source, target = io.BytesIO(png), io.BytesIO()
    target.write(PNG)
    for kind, length in _chunks(source, name):
        body = source.read(length)
        if text := _text(kind, body, name):
            kind = kind if kind == b"comf" else b"tEXt"
            body = f"{text[0]}\0{json.dumps(workflows[text[0]])}".encode("ascii")
        putchunk(target, kind, body)
    return target.getvalue()


def _png(file: BinaryIO, name: str) -> Texts:
    """Pillow would drop the private chunks that follow an animation's first frame, where ComfyUI puts these."""
    texts = {}
    for kind, length in _chunks(file, name):
        start = file.read(min(length, 16))
        if kind in _TEXT_CHUNKS and start.partition(b"\0")[0].decode("latin-1") in KEYWORDS:
            check_size(f"The workflow in {name}", length, MAX_TEXT, "a workflow")
            if text := _text(kind, start + file.read(length - len(start)), name):
                texts[text[0]] = text[1]
    return texts


def _chunks(file: BinaryIO, name: str) -> Iterator[tuple[bytes, int]]:
    """Each one's kind and length, with the file at its body."""
    size, kind, end = file.seek(0, io.SEEK_END), b"", len(PNG)
    while kind != b"IEND":
        file.seek(end)
        length, kind = int.from_bytes(file.read(4), "big"), file.read(4)
        if (end := end + length + 12) > size:
            raise NinodesError(f"{name} is a PNG that is cut short.")
        yield kind, length


def _text(kind: bytes, body: bytes, name: str) -> tuple[str, bytes] | None:
    """A chunk's keyword and text, if it holds a workflow."""
    keyword, _, text = body.partition(b"\0")
    if kind not in _TEXT_CHUNKS or keyword.decode("latin-1") not in KEYWORDS:
        return None
    compressed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] == b"\1")
    if kind in (b"zTXt", b"iTXt"):  # a method; for iTXt also a flag, a language and a translated keyword
        text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    try:
        return keyword.decode(), zlib.decompressobj().decompress(text, MAX_TEXT + 1) if compressed else text
    except zlib.error:
        raise NinodesError(f"The workflow in {name} is damaged.") from None


def _webp(file: BinaryIO, name: str) -> Texts:
    """Pillow would read the whole file to get at its EXIF chunk."""
    from PIL import Image

    exif = Image.Exif()
    try:
        exif.load(_exif_chunk(file, name))
        tags = [value.partition(":") for value in exif.values() if isinstance(value, str)]
    except (EOFError, OSError, SyntaxError, ValueError, struct.error):
        raise NinodesError(f"{name} is a WebP that is damaged or cut short.") from None
    return {key.lower(): text.encode("latin-1") for key, _, text in tags if key.lower() in KEYWORDS}


def _exif_chunk(file: BinaryIO, name: str) -> bytes:
    """Empty if there is none. A chunk is a kind, a length and a body of even size."""
    end, at = 8 + int.from_bytes(file.read(8)[4:], "little"), 12
    if end > file.seek(0, io.SEEK_END):
        raise EOFError
    while at < end:
        file.seek(at)
        kind, length = struct.unpack("<4sI", file.read(8))
        if at + 8 + length > end or not kind.replace(b" ", b"").isalnum():
            raise EOFError
        if kind == b"EXIF":
            check_size(f"The description in {name}", length, 2 * MAX_TEXT, "two workflows")
            return file.read(length)
        at += 8 + length + length % 2
    return b""


def _video(file: BinaryIO, name: str, container: str) -> Texts:
    import av

    try:
        with av.open(file, "r", container) as video:
            return {key.lower(): text.encode() for key, text in video.metadata.items() if key.lower() in KEYWORDS}
    except (av.FFmpegError, OSError, ValueError):
        raise NinodesError(f"{name} is a video that is damaged or cut short.") from None


def _exr(file: BinaryIO, name: str) -> Texts:
    """Its header is a row of attributes: a name, a type, a size and a value."""
    header, at, texts = file.read(2 * MAX_TEXT), 8, {}
    while found := re.compile(rb"([^\0]+)\0[^\0]+\0(....)", re.DOTALL).match(header, at):
        at = found.end() + int.from_bytes(found[2], "little")
        if (key := found[1].decode("latin-1")) in KEYWORDS:
            texts[key] = header[found.end() : at]
    return texts


def _svg(file: BinaryIO, name: str) -> Texts:
    text = file.read(2 * MAX_TEXT).partition(b"<metadata>")[2].partition(b"</metadata>")[0].strip()
    try:
        held = json.loads(text.removeprefix(b"<![CDATA[").removesuffix(b"]]>"))
        return {key: json.dumps(held[key]).encode() for key in KEYWORDS if key in held}
    except (ValueError, TypeError, RecursionError):
        return {}
