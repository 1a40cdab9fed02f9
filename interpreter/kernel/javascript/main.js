// @ts-check
// Serves the requests that the watcher passes on.
"use strict";

const { syncBuiltinESMExports } = require("node:module");
const process = require("node:process");
const { setImmediate } = require("node:timers");
const { Worker } = require("node:worker_threads");
const cells = require("./cells.js");
const channel = require("./channel.js");
const display = require("./display.js");
const openssl = require("./openssl.js");
const { IMPORTER } = require("./rewrite.js");
const { takeGenerators } = require("./reseed.js");
const { tieToCells } = require("./timers.js");
const { findStripper } = require("./typescript.js");

/** @typedef {{ wasInterrupted: boolean, envBefore: [string, string | undefined][] }} Cell */

// slots names the flags in state. The watcher sets the flags, and this thread clears them.
const slots = { busy: 0, stopping: 1 };
const state = new Int32Array(new SharedArrayBuffer(8));

/** @type {Cell | undefined} */
let running;
let count = 0;
let toJavaScript = (/** @type {string} */ code) => code;
/** @type {string | undefined} of a call that is waiting to be greeted */
let nextToken;

/** Greets a waiting call, unless a cell is running. A cell that awaits leaves this thread free to get here. */
function greetIfIdle() {
  if (nextToken === undefined || Atomics.load(state, slots.busy)) return;
  channel.greet(nextToken);
  nextToken = undefined;
}

/** @param {string} code @param {Record<string, string>} env */
async function run(code, env) {
  /** @type {Cell} */
  const cell = { wasInterrupted: false, envBefore: Object.keys(env).map((name) => [name, process.env[name]]) };
  running = cell;
  Object.assign(process.env, env);
  channel.send("count", ++count);
  try {
    openssl.finishReseeding();
    const { value } = await cells.evaluate(toJavaScript(code), `<cell-${count}>`);
    if (running === cell && value !== undefined) display.show(value, true);
  } catch (thrown) {
    if (running === cell && !Atomics.load(state, slots.stopping)) channel.send("error", display.describe(thrown));
  }
  // One more turn of the loop lets a rejection that nothing handles be printed with its cell.
  setImmediate(() => running === cell && !Atomics.load(state, slots.stopping) && finish());
}

function finish() {
  for (const [name, value] of running?.envBefore ?? []) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  running = undefined;
  channel.announce("done");
  Atomics.store(state, slots.busy, 0);
  greetIfIdle();
}

function interrupt() {
  if (!Atomics.load(state, slots.stopping)) return; // the watcher has asked more than once
  if (Atomics.load(state, slots.busy)) {
    if (running) running.wasInterrupted = true;
    channel.send("error", { name: "Interrupted", value: "the cell was interrupted", traceback: "" });
    finish();
  }
  Atomics.store(state, slots.stopping, 0);
  Atomics.notify(state, slots.stopping);
}

/** The host looks for the first words. @returns {never} */
function refuseTypeScript() {
  console.error("the image has no kernel for it; install the package typescript, or Node 22.13 or later");
  process.exit(1);
}

/** @param {string} watcherSource @param {Function} importer */
exports.serve = (watcherSource, importer) => {
  if (process.argv.pop() === "typescript") toJavaScript = findStripper() ?? refuseTypeScript();
  const requests = channel.takeStreams();
  takeGenerators();
  openssl.takeGenerator();
  tieToCells(() => running);
  syncBuiltinESMExports();
  Object.defineProperty(globalThis, IMPORTER, { value: importer });
  Object.assign(globalThis, {
    display: (/** @type {unknown[]} */ ...values) => values.forEach((value) => display.show(value, false)),
  });
  process.execArgv = []; // or a child would be another kernel

  const complain = (/** @type {unknown} */ thrown) => channel.warn(`Uncaught ${display.describe(thrown).traceback}`);
  process.on("uncaughtException", complain).on("unhandledRejection", complain);

  new Worker(watcherSource, { eval: true, execArgv: [], workerData: { requests, state, slots } })
    .on("error", complain)
    .on("exit", () => process.exit(1))
    .on("message", (request) => {
      if (request.op === "hello") nextToken = request.token;
      else if (request.op === "run") run(request.code, request.env ?? {});
      else interrupt();
      greetIfIdle();
    });
};
