// Gives each clone its own random numbers.
"use strict";

const { randomFillSync, randomInt, randomUUID } = require("node:crypto");
const reseedOpenSsl = require("./reseed.node");

// How many results Node.js draws ahead for each.
const CACHED_UUIDS = 128;
const CACHED_INTEGERS = 1024;

// V8's generator cannot be reseeded, so Math.random becomes a "small fast counting" one, sfc32.
const state = randomFillSync(new Int32Array(4));

function word() {
  const result = (state[0] + state[1] + state[3]++) | 0;
  state[0] = state[1] ^ (state[1] >>> 9);
  state[1] = state[2] + (state[2] << 3);
  state[2] = ((state[2] << 21) | (state[2] >>> 11)) + result;
  return result;
}

Math.random = function random() {
  return ((word() >>> 5) * 2 ** 26 + (word() >>> 6)) / 2 ** 53;
};

exports.reseed = () => {
  reseedOpenSsl();
  randomFillSync(state);
  for (let i = 0; i < CACHED_UUIDS; i++) randomUUID();
  for (let i = 0; i < CACHED_INTEGERS; i++) randomInt(2);
};
