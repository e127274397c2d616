"""Classify photos with onnxruntime, NumPy and Pillow alone: onnx_predict.py FILE.onnx PHOTO..."""

import json
import sys
from functools import partial

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
pad = partial(ImageOps.pad, centering=(0.4999, 0.4999))  # an odd pixel goes right, or below
fits: dict = {"stretch": Image.Image.resize, "pad": pad, "crop": ImageOps.fit}
fit, side = fits[about["decoding"]["fit"]], about["image_size"]

for path in sys.argv[2:]:
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
    pixels = np.asarray(fit(photo, (side, side)))[None]  # uint8 [1, side, side, 3]
    (chances,) = session.run(None, {"pixels": pixels})[0]
    print(path, about["class_names"][chances.argmax()], f"{chances.max():.4f}", sep="\t")
