// @ts-check
// Keeps copies of a sandbox's memory from sharing OpenSSL's generator, which makes keys and TLS handshakes.
"use strict";

const process = require("node:process");
const { Worker } = require("node:worker_threads");
const getrandom = require("./getrandom.js");

// Where getrandom.js cannot replace the generator, it is made to reseed itself, which takes seconds. OpenSSL's primary
// generator goes back to the system after 256 requests, and every thread's generators then follow it. Each new thread
// makes two such requests: one for its public generator, and one for its private one.
const THREADS = 132;
const THREADS_AT_ONCE = 4;
const THREAD_TIMEOUT_MS = 60_000;
const THREAD_SOURCE = `
const crypto = require("node:crypto");
const { workerData: done } = require("node:worker_threads");
crypto.randomBytes(1);
crypto.createECDH("prime256v1").generateKeys();
Atomics.store(done, 0, 1);
Atomics.notify(done, 0);`;

let threadsLeft = 0;

function startThread() {
  const done = new Int32Array(new SharedArrayBuffer(4));
  new Worker(THREAD_SOURCE, { eval: true, execArgv: [], workerData: done, stdout: true, stderr: true });
  return done;
}

/** Blocks until the generator is this copy's own. If it is interrupted or throws, the next call goes on with it. */
function finishReseeding() {
  while (threadsLeft > 0) {
    for (const done of Array.from({ length: THREADS_AT_ONCE }, startThread)) {
      if (Atomics.wait(done, 0, 0, THREAD_TIMEOUT_MS) === "timed-out") {
        throw new Error("cannot reseed OpenSSL's generator: a thread did not start; restart the context");
      }
      threadsLeft--;
    }
  }
}

exports.finishReseeding = finishReseeding;

exports.takeGenerator = () => {
  if (getrandom.install()) return;
  process.on("SIGURG", () => {
    threadsLeft = THREADS;
    finishReseeding();
  });
};
