// Workers that are drawing when the template is taken, and so may be the first to run in a clone.

import { randomBytes, randomInt, randomUUID } from "node:crypto";
import { once } from "node:events";
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";

const draw = () => [Math.random(), randomInt(2 ** 47), randomUUID(), crypto.randomUUID(), randomBytes(16).toString("hex")];

const after = workerData ?? new BigInt64Array(new SharedArrayBuffer(8));
const workers = [];

if (isMainThread) {
  for (const options of [{}, { execArgv: [] }, { env: {} }]) {
    workers.push(new Worker(new URL(import.meta.url), { workerData: after, ...options }));
    await once(workers.at(-1), "message");
  }
} else {
  const draws = [[Date.now(), ...draw()]];
  parentPort.postMessage("started");
  while (!Atomics.load(after, 0) || draws.at(-1)[0] < after[0]) {
    Atomics.wait(after, 0, 0n, 1);
    draws.push([Date.now(), ...draw()]);
  }
  parentPort.postMessage(draws.find(([began]) => began >= after[0]).slice(1));
}

export async function handler(event) {
  const answers = Promise.all(workers.map((worker) => once(worker, "message")));
  Atomics.store(after, 0, BigInt(Math.ceil(event.after * 1000)));
  return (await answers).flat(2);
}
