// The calls with which aws-lambda-ric and its wrapper reach the Runtime API, over one connection.
//
// The client may exit as soon as it has posted an error. `node:http` would not have sent it by
// then, but a write to an idle socket is made at once.
"use strict";

const [host, port] = process.env.AWS_LAMBDA_RUNTIME_API.split(":");
const socket = require("node:net").connect({ host, port, noDelay: true }).unref();

// Requests that await their responses. Only the first has been sent.
const queue = [];
let chunks = [];
let received = 0;
let head = null;

function parseHead() {
  const bytes = Buffer.concat(chunks);
  const end = bytes.indexOf("\r\n\r\n");
  if (end < 0) return null;
  const [status, ...lines] = bytes.toString("latin1", 0, end).split("\r\n");
  const headers = {};
  for (const line of lines) {
    const colon = line.indexOf(":");
    headers[line.slice(0, colon).toLowerCase()] = line.slice(colon + 1).trim();
  }
  return { status, headers, size: end + 4 };
}

socket.on("data", (chunk) => {
  chunks.push(chunk);
  received += chunk.length;
  head ??= parseHead();
  if (!head || received < head.size + Number(head.headers["content-length"] ?? 0)) return;

  queue.shift().resolve({ ...head, bodyJson: Buffer.concat(chunks).toString("utf8", head.size) });
  [chunks, received, head] = [[], 0, null];
  // An idle socket must not keep the event loop alive: the client waits for that to empty.
  if (queue.length) socket.write(queue[0].text);
  else socket.unref();
});

socket.on("close", () => process.exit(1));

function request(method, path, body = "") {
  const text =
    `${method} /2018-06-01/runtime/${path} HTTP/1.1\r\n` +
    `Host: ${host}\r\nContent-Length: ${Buffer.byteLength(body)}\r\n\r\n${body}`;
  return new Promise((resolve) => {
    if (queue.push({ text, resolve }) === 1) socket.ref().write(text);
  });
}

exports.next = async () => {
  const response = await request("GET", "invocation/next");
  if (!response.status.includes(" 200")) throw new Error(`Runtime API: ${response.status}`);
  return response;
};
exports.restore = () => request("GET", "restore/next");
exports.done = (id, body) => void request("POST", `invocation/${id}/response`, body);
exports.error = (id, body) => void request("POST", `invocation/${id}/error`, body);
