// To deploy it: quickmatch deploy . --runtime nodejs20.x --handler index.handler --memory 256

import { randomBytes, randomInt, randomUUID } from "node:crypto";

// Every clone draws its own values from these.
const draw = () => ({
  math: Math.random(),
  bytes: randomBytes(16).toString("hex"),
  integer: randomInt(2 ** 47),
  uuid: randomUUID(),
});

const init = draw();
let calls = 0;

export const handler = async ({ name }) => ({
  message: `Hello, ${name}!`,
  calls: ++calls,
  init,
  drawn: draw(),
});
