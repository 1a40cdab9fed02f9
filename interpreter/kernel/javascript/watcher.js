// @ts-check
// Reads the host's requests on a thread of its own, so that it can stop a main thread that never yields.
"use strict";

const { readdirSync, readFileSync } = require("node:fs");
const { Session } = require("node:inspector");
const { Socket } = require("node:net");
const { createInterface } = require("node:readline");
const { parentPort, workerData } = require("node:worker_threads");

const RETRY_MS = 250;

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

/** Sends SIGINT to the running cell's processes, and spares those that earlier cells left running. */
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
  const terminated = new Promise((resolve) => session.post("Runtime.terminateExecution", resolve));
  return terminated.finally(() => session.disconnect());
}

function askToStop() {
  parentPort?.postMessage({ op: "interrupt" });
  if (Atomics.load(state, slots.busy)) interruptChildren();
}

async function interrupt() {
  Atomics.store(state, slots.stopping, 1);
  askToStop();
  while (Atomics.wait(state, slots.stopping, 1, RETRY_MS) === "timed-out") {
    // The main thread cannot be stopped while it waits for a child, and may go on to start another.
    const again = setInterval(askToStop, RETRY_MS);
    await terminate();
    clearInterval(again);
    // If the main thread was only slow, terminate may have cut short its handling of one of these requests.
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

// A kernel that cannot read requests is of no use.
listen().finally(() => process.kill(process.pid, "SIGKILL"));
