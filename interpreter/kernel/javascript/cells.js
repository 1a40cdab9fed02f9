// @ts-check
// Evaluates a cell as a debugger's console does: with top-level await, and with let and
// const that may be declared again.
"use strict";

const { Session } = require("node:inspector");
const { types } = require("node:util");
const { promiseHooks } = require("node:v8");
const { rewrite } = require("./rewrite.js");

const session = new Session();
session.connect();

/** @param {string} method @param {object} params @returns {Promise<any>} */
const post = (method, params) =>
  new Promise((resolve, reject) => {
    session.post(method, params, (error, reply) => (error ? reject(error) : resolve(reply)));
  });

// The inspector only describes values. fetchValue gets a real value by having the inspector push it onto tray.
/** @type {unknown[]} */
const tray = [];
Object.assign(globalThis, { tray });
const trayHandle = post("Runtime.evaluate", { expression: "tray" });
Reflect.deleteProperty(globalThis, "tray");

/** @param {import("node:inspector").Runtime.RemoteObject} described */
async function fetchValue({ objectId, value, unserializableValue }) {
  await post("Runtime.callFunctionOn", {
    objectId: (await trayHandle).result.objectId,
    functionDeclaration: "function (value) { this.push(value) }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return { value: tray.pop() }; // wrapped, so that an object with a then is not awaited
}

// If the promise of a cell that never ends were collected, the inspector would answer from
// inside the collector, which is fatal.
/** @type {Map<string, Promise<unknown>>} */
const unsettled = new Map();

/** @param {string} expression @param {string} name @returns {Promise<any>} */
function start(expression, name) {
  return new Promise((resolve, reject) => {
    const stopWatching = promiseHooks.onInit((first) => {
      unsettled.set(name, first);
      stopWatching();
    });
    const params = { expression, replMode: true, awaitPromise: true, objectGroup: name };
    session.post("Runtime.evaluate", params, (error, reply) => {
      unsettled.delete(name);
      if (error) reject(error);
      else resolve(reply);
    });
    stopWatching();
  });
}

/** Gives the value of the last statement, once that has settled. @param {string} code @param {string} name */
exports.evaluate = async (code, name) => {
  const { result, exceptionDetails } = await start(`${rewrite(code)}\n//# sourceURL=${name}`, name);
  const { value } = await fetchValue(exceptionDetails?.exception ?? result);
  await post("Runtime.releaseObjectGroup", { objectGroup: name });
  if (!exceptionDetails) return { value: types.isPromise(value) ? await value : value };
  if (value instanceof SyntaxError && !value.stack?.includes("<cell-")) {
    const { lineNumber, columnNumber } = exceptionDetails;
    value.stack = `${value.name}: ${value.message}\n    at ${name}:${lineNumber + 1}:${columnNumber + 1}`;
  }
  throw value;
};
