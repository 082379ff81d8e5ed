import { setTimeout } from "node:timers/promises";

const write = (stream, data) => new Promise((done) => stream.write(data, done));

export const handler = awslambda.streamifyResponse(async (event, stream) => {
  const { head, mib, then } = event.queryStringParameters ?? event;
  if (head) stream = awslambda.HttpResponseStream.from(stream, JSON.parse(head));
  await write(stream, "first");
  for (let sent = 0; sent < (mib ?? 0); sent++) await write(stream, Buffer.alloc(1 << 20, sent));
  if (then === "hang") await setTimeout(1e9);
  if (then === "fail") throw new RangeError("midway");
  stream.end("last");
});
