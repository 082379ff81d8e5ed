// Makes a call with AWS's JavaScript SDK for each line of input, and prints a line for each.
// Bytes come and go as {"base64": ...}.

const readline = require("node:readline");
const { Lambda } = require("@aws-sdk/client-lambda");
const { STS } = require("@aws-sdk/client-sts");

const clients = { lambda: new Lambda({ maxAttempts: 1 }), sts: new STS({ maxAttempts: 1 }) };
const revive = (_, value) => (value?.base64 ? Buffer.from(value.base64, "base64") : value);

function replace(key, value) {
  const original = this[key];
  if (!(original instanceof Uint8Array)) return value;
  return { base64: Buffer.from(original).toString("base64") };
}

async function call({ service, method, request }) {
  const reply = await clients[service][method](request);
  if (reply.EventStream) {
    const events = [];
    for await (const event of reply.EventStream) events.push(event);
    reply.EventStream = events;
  }
  return reply;
}

async function main() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const reply = await call(JSON.parse(line, revive)).catch((error) => ({ Refused: error.name }));
    console.log(JSON.stringify(reply, replace));
  }
}

main();
