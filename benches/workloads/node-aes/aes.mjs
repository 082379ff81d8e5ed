// Encrypts and decrypts some 256 KiB with AES-256-GCM, in messages of 4 KiB.
import { createCipheriv, createDecipheriv, createHash } from "node:crypto";

export async function handler({ seed }) {
  const key = createHash("sha256").update(`key ${seed}`).digest();
  const digest = createHash("sha256");
  for (let number = 0; number < 48 + ((seed * 7) % 32); number++) {
    const message = Buffer.alloc(4096, `message ${number}`);
    const nonce = Buffer.alloc(12, number);
    const cipher = createCipheriv("aes-256-gcm", key, nonce);
    const secret = Buffer.concat([cipher.update(message), cipher.final()]);
    const decipher = createDecipheriv("aes-256-gcm", key, nonce).setAuthTag(cipher.getAuthTag());
    const opened = Buffer.concat([decipher.update(secret), decipher.final()]);
    if (!opened.equals(message)) throw new Error("a message was garbled");
    digest.update(secret);
  }
  return { sha256: digest.digest("hex") };
}
