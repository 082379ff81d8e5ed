"""Rotates and flips a JPEG picture with Pillow."""

import hashlib
import io
from pathlib import Path

from PIL import Image

Image.preinit()


def handler(event: dict[str, int], context: object) -> dict[str, object]:
    with Image.open(Path(__file__).with_name(f"photo-{event['seed'] % 4}.jpg")) as photo:
        turned = photo.rotate(7 * event["seed"] + 1, expand=True)
    out = io.BytesIO()
    turned.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(out, "JPEG")
    return {"size": turned.size, "sha256": hashlib.sha256(out.getvalue()).hexdigest()}
