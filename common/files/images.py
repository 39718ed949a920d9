"""An image file's pixels, as every model here sees them, and the small copies that a report shows."""

import io
import re
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 89_000_000  # a small file can claim enough pixels to use up the host's memory
MAX_FILE_BYTES = 2**29
THUMBNAILS = "images"
"""The folder of a run that has DIGEST.jpg for each image that its logs mention."""
DIGEST_DIGITS = 28
MENTION = re.compile(rf"<image:([0-9a-f]{{{DIGEST_DIGITS}}})(?:, \d+ tokens)?>")
"""An image in a logged text: its marker in a message, or its tokens in decoded ids. The group is its digest."""

_THUMBNAIL_EDGE = 192


class UnreadableImage(ValueError):
    """The message completes a sentence about the image, and gives the remedy."""


def decode(content: bytes) -> Image.Image:
    """The first frame in RGB, turned upright, and on white where it is transparent. vLLM reads an image alike."""
    image = open_header(content)
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(f"is {image.width:,} x {image.height:,}, over {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        return as_rgb(ImageOps.exif_transpose(image))
    except UnreadableImage:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImage(f"is damaged or cut short ({error}). Copy it again, or remove it.") from None


def open_header(content: bytes) -> Image.Image:
    """The image, of which only the format and the size have been read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise UnreadableImage(f"has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (UnidentifiedImageError, OSError, ValueError):
        raise UnreadableImage(f"is not a whole file of one of these kinds: {', '.join(FORMATS)}. Convert it.") from None


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting would clip all but the darkest pixels to white
        raise UnreadableImage("has more than 8 bits in a channel. Scale its values to 8 bits.")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def as_png(image: Image.Image) -> bytes:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise UnreadableImage(f"is {image.width:,} x {image.height:,}, but must have 1 to {MAX_PIXELS:,} pixels.")
    file = io.BytesIO()
    as_rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(content: bytes) -> bytes:
    """A small JPEG of the image."""
    image = decode(content)
    image.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return file.getvalue()
