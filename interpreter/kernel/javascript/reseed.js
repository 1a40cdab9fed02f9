// @ts-check
// Makes each copy of a sandbox's memory draw its own random numbers. V8's generator cannot be reseeded from
// JavaScript, and Node keeps some of OpenSSL's output for later, so what draws on those is replaced.
"use strict";

const crypto = require("node:crypto");
const { openSync, readSync } = require("node:fs");
const process = require("node:process");

const source = openSync("/dev/urandom", "r");

/**
 * Fills target, or count of its elements from offset, with the system's random bytes.
 * @template {ArrayBufferView | ArrayBuffer} T @param {T} target @param {number} offset @param {number} [count]
 */
function fill(target, offset = 0, count) {
  const view = ArrayBuffer.isView(target) ? target : new Uint8Array(target);
  const width = "BYTES_PER_ELEMENT" in view ? Number(view.BYTES_PER_ELEMENT) : 1;
  const length = count === undefined ? view.byteLength - offset * width : count * width;
  const bytes = new Uint8Array(view.buffer, view.byteOffset + offset * width, length);
  for (let filled = 0; filled < bytes.length; ) filled += readSync(source, bytes, filled, bytes.length - filled, null);
  return target;
}

const pool = new Uint32Array(16384);
let drawn = pool.length;

function random() {
  if (drawn >= pool.length) {
    fill(pool);
    drawn = 0;
  }
  const at = (drawn += 2);
  return ((pool[at - 2] >>> 5) * 2 ** 26 + (pool[at - 1] >>> 6)) / 2 ** 53;
}

function uuid() {
  const bytes = fill(new Uint8Array(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  const digits = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
  return digits.replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/** @param {number} low @param {number} high */
function integer(low, high) {
  // 128 bits over a range of at most 48 leave no bias that could be seen.
  const [upper, lower] = fill(new BigUint64Array(2));
  return low + Number(((upper << 64n) | lower) % BigInt(high - low));
}

/**
 * Lets the original check the arguments and shape the result, and then draws that again.
 * @param {any} owner @param {string} name @param {(result: any, ...args: any[]) => unknown} redraw
 */
function replace(owner, name, redraw) {
  const original = owner[name];
  /** @this {unknown} @param {any[]} args */
  function value(...args) {
    if (typeof args.at(-1) !== "function") return redraw(original.apply(this, args), ...args);
    const then = args.pop();
    /** @param {Error | null} error @param {unknown} result */
    const finish = (error, result) => (error ? then(error) : then(error, redraw(result, ...args)));
    return original.call(this, ...args, finish);
  }
  Object.defineProperty(owner, name, { value, writable: true, configurable: true });
}

exports.takeGenerators = () => {
  Math.random = random;
  process.on("SIGURG", () => (drawn = pool.length));
  replace(crypto, "randomBytes", (bytes) => fill(bytes));
  replace(crypto, "randomFill", (target, _same, offset, count) => fill(target, offset, count));
  replace(crypto, "randomFillSync", (target, _same, offset, count) => fill(target, offset, count));
  replace(crypto, "randomInt", (_drawn, first, second) =>
    second === undefined ? integer(0, first) : integer(first, second),
  );
  replace(crypto, "randomUUID", uuid);
  replace(crypto.webcrypto, "randomUUID", uuid);
  replace(crypto.webcrypto, "getRandomValues", (target) => fill(target));
};
