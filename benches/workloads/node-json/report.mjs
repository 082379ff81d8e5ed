// Parses some 200 KB of JSON, and writes it out again with indents.
import { createHash } from "node:crypto";

const RECORDS = Array.from({ length: 4000 }, (_, id) => {
  const place = { city: `town ${id % 97}`, at: [id / 7, -id / 3] };
  return JSON.stringify({ id, name: `user ${id}`, tags: ["a", "b", "ç"], place });
});

export async function handler({ seed }) {
  const [first, count] = [(seed * 53) % 2000, 1125 + ((seed * 211) % 750)];
  const records = JSON.parse(`[${RECORDS.slice(first, first + count)}]`);
  const text = JSON.stringify(records, null, 2);
  return { records: records.length, sha256: createHash("sha256").update(text).digest("hex") };
}
