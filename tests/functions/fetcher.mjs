import { createHash } from "node:crypto";

export async function handler(url) {
  try {
    const body = await (await fetch(url)).arrayBuffer();
    return createHash("sha256").update(Buffer.from(body)).digest("hex");
  } catch (error) {
    return error.cause.code;
  }
}
