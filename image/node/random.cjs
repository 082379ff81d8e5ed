// Gives each clone its own random numbers. Every thread loads this before the function's code.
"use strict";

const crypto = require("node:crypto");
const threads = require("node:worker_threads");

const { randomFillSync, randomInt, randomUUID } = crypto;

// All threads share the phase. During CLONING none can tell whether it is in a clone yet.
const [INIT, CLONING, CLONE] = [0, 1, 2];
if (threads.isMainThread) {
  require("./kernel_rand.node");
  threads.setEnvironmentData(__filename, new Int32Array(new SharedArrayBuffer(4)));
}
const phase = threads.getEnvironmentData(__filename);

// Returns a function to call before each draw, which calls `renew` if the state may be a template's.
function guard(renew) {
  let renewedIn = INIT;
  return () => {
    const now = Atomics.load(phase, 0);
    if (now !== renewedIn || now === CLONING) renew();
    renewedIn = now;
  };
}

// V8's generator cannot be reseeded, so Math.random becomes a "small fast counting" one, sfc32.
const state = randomFillSync(new Int32Array(4));
const checkState = guard(() => randomFillSync(state));

function word() {
  const result = (state[0] + state[1] + state[3]++) | 0;
  state[0] = state[1] ^ (state[1] >>> 9);
  state[1] = state[2] + (state[2] << 3);
  state[2] = ((state[2] << 21) | (state[2] >>> 11)) + result;
  return result;
}

Math.random = function random() {
  checkState();
  return ((word() >>> 5) * 2 ** 26 + (word() >>> 6)) / 2 ** 53;
};

// Node.js draws this many results ahead, and only using them up discards them.
const checkUuids = guard(() => Array.from({ length: 128 }, () => randomUUID()));
const checkIntegers = guard(() => Array.from({ length: 1024 }, () => randomInt(2)));

for (const [owner, name, check] of [
  [crypto, "randomInt", checkIntegers],
  [crypto, "randomUUID", checkUuids],
  [Object.getPrototypeOf(crypto.webcrypto), "randomUUID", checkUuids],
]) {
  const apply = (...call) => (check(), Reflect.apply(...call));
  owner[name] = new Proxy(owner[name], { apply });
}

// A worker inherits the flag that loads this file, unless it is given flags of its own.
threads.Worker = new Proxy(threads.Worker, {
  construct(Worker, [source, options], target) {
    if (Array.isArray(options?.execArgv)) {
      options = { ...options, execArgv: [`--require=${__filename}`, ...options.execArgv] };
    }
    return Reflect.construct(Worker, [source, options], target);
  },
});

// Runs `wait`, inside which the template is taken.
exports.whileCloning = (wait) => {
  Atomics.store(phase, 0, CLONING);
  return wait().finally(() => Atomics.store(phase, 0, CLONE));
};
