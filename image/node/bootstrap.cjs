// Runs the stock Lambda client, aws-lambda-ric, so that it can be cloned from a template.
"use strict";

const { whileCloning } = require("./random.cjs");
const transport = require("./transport.cjs");

// The template is taken inside the first `next`.
let isTemplate = true;
function next() {
  if (!isTemplate) return transport.next();
  isTemplate = false;
  // A clone that serves connections wakes with no event.
  const listens = process.getActiveResourcesInfo().includes("TCPServerWrap");
  return listens ? whileCloning(transport.restore).then(transport.next) : whileCloning(transport.next);
}

// The client's own transport is C++ that a host would have to compile. Ours takes its place.
const addon = require.resolve("./aws-lambda-ric/dist/rapid-client.node");
require.cache[addon] = { loaded: true, exports: { ...transport, next } };

import("./aws-lambda-ric/dist/index.mjs").then((client) =>
  client.run(process.env.LAMBDA_TASK_ROOT, process.env._HANDLER),
);
