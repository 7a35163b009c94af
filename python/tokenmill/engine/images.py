"""Images as Python programs have them, as the data URLs that the Rust API reads."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from tokenmill import _arguments as check

# What PNG stores as it is. Pillow converts the others.
PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def url_of(name: str, image: Any) -> str:
    """A PIL image, an array or a tensor of bytes, the bytes of a file, or a URL."""
    if isinstance(image, str):
        return image
    if hasattr(image, "__array__") and not hasattr(image, "save"):
        image = _from_array(name, image)
    if hasattr(image, "save"):
        file = io.BytesIO()
        storable = image if image.mode in PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
        storable.save(file, "PNG", compress_level=1, icc_profile=None, exif=image.info.get("exif"))
        image = file.getvalue()
    if not isinstance(image, bytes | bytearray):
        raise check.wrong_type(name, "a PIL image, an array, a file's bytes or a URL", image)
    return f"data:;base64,{base64.b64encode(image).decode()}"


def _from_array(name: str, image: Any) -> Any:
    from PIL import Image

    array = image.__array__()
    if array.dtype.name != "uint8" or array.ndim not in (2, 3):
        raise ValueError(f"{name} must be the uint8 pixels of one image, not {array.dtype} in the shape {array.shape}.")
    is_planar = array.ndim == 3 and array.shape[0] == 3 and array.shape[2] not in (3, 4)
    return Image.fromarray(array.transpose(1, 2, 0) if is_planar else array)


def urls_in(name: str, multi_modal_data: object) -> list[str]:
    if not isinstance(multi_modal_data, Mapping):
        raise check.wrong_type(name, "a dict", multi_modal_data)
    check.refuse(**{f"{name}[{kind!r}]": data for kind, data in multi_modal_data.items() if kind != "image"})
    images, name = multi_modal_data.get("image"), f"{name}['image']"
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        return [url_of(f"{name}[{index}]", image) for index, image in enumerate(images)]  # type: ignore[arg-type]
    return [] if images is None else [url_of(name, images)]


def plain_message(name: str, message: object) -> dict[str, Any]:
    """A message as JSON data, in which the parts that held objects have URLs."""

    def plain(index: int, part: Any) -> Any:
        keys = [key for key in ("image_pil", "image") if isinstance(part, Mapping) and part.get(key) is not None]
        if not keys:
            return part
        return {"type": "image_url", "image_url": url_of(f"{name}['content'][{index}]", part[keys[0]])}

    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        message = {**message, "content": [plain(*numbered) for numbered in enumerate(message["content"])]}
    return check.json_object(name, message)
