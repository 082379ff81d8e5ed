// Writes four JPEG pictures, of about 800 by 600.
import sharp from "sharp";

for (let number = 0; number < 4; number++) {
  const [width, height] = [720 + 56 * number, 540 + 40 * number];
  const pixels = Uint8Array.from({ length: 3 * width * height }, (_, at) => {
    const [band, x, y] = [at % 3, Math.floor(at / 3) % width, Math.floor(at / 3 / width)];
    return 128 + 127 * Math.sin((x * y) / (900 + 400 * band) + x / (20 + number));
  });
  const picture = sharp(pixels, { raw: { width, height, channels: 3 } });
  await picture.jpeg({ quality: 90 }).toFile(`photo-${number}.jpg`);
}
