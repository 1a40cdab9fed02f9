// @ts-check
// Reads the host's requests on a thread of its own, so that it can stop a main thread that never yields.
"use strict";

const { readdirSync, readFileSync } = require("node:fs");
const { Session } = require("node:inspector");
const { Socket } = require("node:net");
const { createInterface } = require("node:readline");
const { parentPort, workerData } = require("node:worker_threads");

const PATIENCE_MS = 250;

/** @type {{ requests: number, state: Int32Array, slots: Record<string, number> }} */
const { requests, state, slots } = workerData;
/** @type {Set<number>} */
let oldProcesses = new Set();
let hello = {};

const living = () => readdirSync("/proc").map(Number).filter(Boolean);

/** @param {number} pid */
function parentOf(pid) {
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, "latin1");
    return Number(stat.slice(stat.lastIndexOf(")")).split(" ")[2]);
  } catch {
    return 0; // it has exited
  }
}

/** Spares what earlier cells left running. */
function interruptChildren() {
  const fresh = living().filter((pid) => !oldProcesses.has(pid));
  const parents = fresh.map(parentOf);
  const family = [process.pid];
  for (const member of family) family.push(...fresh.filter((_, i) => parents[i] === member));
  for (const pid of family.slice(1)) {
    try {
      process.kill(pid, "SIGINT");
    } catch {
      // It has exited.
    }
  }
}

/** Stops whatever JavaScript the main thread is running, and waits for that. */
function terminate() {
  const session = new Session();
  session.connectToMainThread();
  return new Promise((resolve) => session.post("Runtime.terminateExecution", resolve)).finally(() => session.disconnect());
}

function askToStop() {
  parentPort?.postMessage({ op: "interrupt" });
  if (Atomics.load(state, slots.busy)) interruptChildren();
}

async function interrupt() {
  Atomics.store(state, slots.stopping, 1);
  askToStop();
  while (Atomics.wait(state, slots.stopping, 1, PATIENCE_MS) === "timed-out") {
    // It cannot be stopped while it waits for a child, and may go on to start another.
    const again = setInterval(askToStop, PATIENCE_MS);
    await terminate();
    clearInterval(again);
    // If it was only slow, what was stopped may have been the answer to one of these.
    parentPort?.postMessage(hello);
    parentPort?.postMessage({ op: "interrupt" });
  }
}

async function listen() {
  for await (const line of createInterface({ input: new Socket({ fd: requests, writable: false }) })) {
    let request;
    try {
      request = JSON.parse(line);
    } catch {
      continue; // blank, or cut short by a pause
    }
    if (request.op === "interrupt") {
      await interrupt();
      continue;
    }
    if (request.op === "hello") hello = request;
    if (request.op === "run") {
      oldProcesses = new Set(living());
      Atomics.store(state, slots.busy, 1);
    }
    parentPort?.postMessage(request);
  }
}

// A kernel that cannot hear is of no use.
listen().finally(() => process.kill(process.pid, "SIGKILL"));
