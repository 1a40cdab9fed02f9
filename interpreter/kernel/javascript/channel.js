// @ts-check
// A cell's output, and the frames that go back to the host amid it.
"use strict";

const { Buffer } = require("node:buffer");
const { closeSync, openSync, writeSync } = require("node:fs");
const process = require("node:process");
const { Readable, Writable } = require("node:stream");

const PIECE = 4000; // with its marker, under what a pipe writes at once
const FIRST = 1;
const LAST = 2;

const { stringify } = JSON;
const neverSet = new Int32Array(new SharedArrayBuffer(4));
let marker = "";

/** @param {number} descriptor @param {Uint8Array} data */
function writeAll(descriptor, data) {
  for (let written = 0; written < data.length; ) {
    try {
      written += writeSync(descriptor, data, written);
    } catch (error) {
      if (/** @type {NodeJS.ErrnoException} */ (error).code !== "EAGAIN") throw error;
      Atomics.wait(neverSet, 0, 0, 1); // a child has changed the pipe's mode
    }
  }
}

/** @param {number} descriptor @param {string} text */
function writeMessage(descriptor, text) {
  const message = Buffer.from(text);
  for (let start = 0; start < message.length; start += PIECE) {
    const flags = (start === 0 ? FIRST : 0) + (start + PIECE >= message.length ? LAST : 0);
    const piece = message.subarray(start, start + PIECE);
    writeAll(descriptor, Buffer.concat([Buffer.from(marker + flags), piece, Buffer.from("\n")]));
  }
}

/**
 * Node's own streams queue what a full pipe will not take, and an interrupt can leave
 * them stuck in mid-write. The stream that this returns has no state.
 * @param {number} descriptor
 */
function directStream(descriptor) {
  /** @param {string | Uint8Array} data @param {unknown} [encoding] @param {unknown} [then] */
  const write = (data, encoding, then = encoding) => {
    const named = typeof encoding === "string" && Buffer.isEncoding(encoding) ? encoding : "utf8";
    writeAll(descriptor, typeof data === "string" ? Buffer.from(data, named) : data);
    if (typeof then === "function") then();
    return true;
  };
  return Object.assign(new Writable({ write }), { fd: descriptor, write });
}

/** Returns the descriptor on which requests come, and leaves cells an empty input. */
exports.takeStreams = () => {
  const requests = openSync("/proc/self/fd/0", "r");
  closeSync(0);
  openSync("/dev/null", "r");
  Object.defineProperty(process, "stdin", { value: Object.assign(Readable.from([]), { fd: 0 }), configurable: true });
  Object.defineProperty(process, "stdout", { value: directStream(1), configurable: true });
  Object.defineProperty(process, "stderr", { value: directStream(2), configurable: true });
  return requests;
};

/** Marks the same moment on both streams. @param {string} word */
exports.announce = (word) => {
  writeMessage(1, word);
  writeMessage(2, word);
};

/** @param {string} token */
exports.greet = (token) => {
  marker = "\0" + token;
  exports.announce("ready");
};

/** @param {string} kind @param {unknown} body */
exports.send = (kind, body) => writeMessage(1, `${kind} ${stringify(body)}`);

/** @param {string} text */
exports.warn = (text) => writeAll(2, Buffer.from(text + "\n"));
