"""Read image files as people have them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 89_000_000  # where Pillow starts to warn
# Pillow reads some others by running outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_ENDINGS = "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm jp2"
# These cannot be read, but to pass over them would lose rows in silence.
_UNREAD_ENDINGS = "heic heif avif dcm svg psd dng cr2 nef arw"
ENDINGS = tuple(f".{ending}" for ending in f"{_ENDINGS} {_UNREAD_ENDINGS}".split())
# A deep picture's greatest value, and what is then white. Files do not say how many of their bits
# are in use. There are no jumps, so that like pictures stay alike.
_PEAKS = (1, 2**6, 2**8 - 1, 2**10, 2**12 - 1, 2**14)
_WHITES = (1, 2**8 - 1, 2**8 - 1, 2**12 - 1, 2**12 - 1, 2**16 - 1)


class BrokenImageError(ValueError):
    """Its message names the file and what is wrong with it."""


def refusal(problems: list[str]) -> ValueError:
    more = f" and {len(problems) - 5:,} more" * (len(problems) > 5)
    return ValueError(
        f"Cannot read {'; '.join(problems[:5])}{more}. Mend or remove such files, or pass "
        "--data.skip_broken true to leave their rows out."
    )


def digest_of(path: str, decode: bool) -> bytes:
    """Of the file's bytes, once its header or, with ``decode``, all of it has proved sound."""
    with _named(path):
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    return _digest(path, status.st_size, status.st_mtime_ns, decode)


def read_pixels(path: str, side: int) -> NDArray[np.uint8]:
    """The whole picture, upright and in RGB, stretched to ``(side, side, 3)``."""
    with _opened(path) as stored:
        stored.draft("RGB", (side, side))  # a JPEG decodes faster at a fraction of its size
        image = _in_rgb(ImageOps.exif_transpose(stored))
        return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3))


@lru_cache(2**20)
def _digest(path: str, size: int, changed: int, decode: bool) -> bytes:
    if decode:
        read_pixels(path, 8)
    with _opened(path):
        return blake2b(Path(path).read_bytes(), digest_size=16).digest()


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    with _named(path), Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _named(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BrokenImageError(f"{path} (there is no such file)") from error
    except UnidentifiedImageError as error:
        raise BrokenImageError(f"{path} (it is none of {', '.join(_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise BrokenImageError(f"{path} (it has over {MAX_PIXELS:,} pixels)") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BrokenImageError(f"{path} ({error})") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values = values - min(values.min(), 0)
        white = max(np.interp(values.max(), _PEAKS, _WHITES), values.max())
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
