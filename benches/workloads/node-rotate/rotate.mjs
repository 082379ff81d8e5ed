// Rotates and flips a JPEG picture with sharp.
import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";
import sharp from "sharp";

// A warm call must do the work again, and with the one CPU that a guest has.
sharp.cache(false);
sharp.concurrency(1);

export async function handler({ seed }) {
  const photo = sharp(fileURLToPath(new URL(`photo-${seed % 4}.jpg`, import.meta.url)));
  const turned = photo.rotate(7 * seed + 1).flop();
  const { data, info } = await turned.jpeg().toBuffer({ resolveWithObject: true });
  return { size: [info.width, info.height], sha256: createHash("sha256").update(data).digest("hex") };
}
