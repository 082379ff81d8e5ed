"""Totals sales with pandas, and draws them with NumPy and Pillow. To deploy it:

pip install --no-compile -r requirements.txt --target build && cp app.py build
quickmatch deploy build --name data-python --handler app.handler --memory 512
"""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

HEIGHT = 64
AT_INIT = np.random.random()


def handler(event: dict[str, Any], context: object) -> dict[str, object]:
    totals = pd.DataFrame(event["sales"]).groupby("city")["amount"].sum()
    heights = totals.to_numpy() / totals.max() * HEIGHT
    bars = np.arange(HEIGHT, 0, -1)[:, np.newaxis] <= heights
    png = io.BytesIO()
    Image.fromarray(bars.repeat(16, axis=1)).save(png, "PNG")
    return {
        "totals": totals.to_dict(),
        "chart": base64.b64encode(png.getvalue()).decode(),
        "init": {"numpy": AT_INIT},
        "drawn": {"numpy": np.random.random()},
    }
