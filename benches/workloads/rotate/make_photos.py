"""Writes four JPEG pictures, of about 800 by 600."""

from PIL import Image

for number in range(4):
    size = (720 + 56 * number, 540 + 40 * number)
    views = [(-2 + shift / 4, -1.2, 0.6 - number / 5, 1.2 - shift / 3) for shift in range(3)]
    bands = [Image.effect_mandelbrot(size, view, 40) for view in views]
    Image.merge("RGB", bands).save(f"photo-{number}.jpg", quality=90)
