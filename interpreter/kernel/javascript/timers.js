// @ts-check
// Nothing can cancel an await. A cell that was interrupted in one is kept from waking up
// instead: the timers that it set never fire.
"use strict";

const timers = require("node:timers");
const promised = require("node:timers/promises");

/** @typedef {{ wasInterrupted: boolean }} Owner */

/** @param {() => Owner | undefined} running */
exports.tieToCells = (running) => {
  for (const name of /** @type {const} */ (["setTimeout", "setInterval", "setImmediate"])) {
    /** @type {Function} */
    const set = timers[name];
    /** @param {unknown} callback @param {unknown[]} rest */
    const tied = (callback, ...rest) => {
      const owner = running();
      if (!owner || typeof callback !== "function") return set(callback, ...rest);
      /** @this {NodeJS.Timeout} @param {unknown[]} args */
      function fire(...args) {
        if (!owner?.wasInterrupted) Reflect.apply(/** @type {Function} */ (callback), this, args);
        else if (name === "setInterval") timers.clearInterval(this);
      }
      return set(fire, ...rest);
    };
    Object.setPrototypeOf(tied, set); // for util.promisify
    Object.assign(timers, { [name]: tied });
    Object.assign(globalThis, { [name]: tied });
  }
  for (const name of /** @type {const} */ (["setTimeout", "setImmediate"])) {
    /** @type {(...args: any[]) => Promise<unknown>} */
    const wait = promised[name];
    /** @param {unknown[]} args */
    const tied = (...args) => {
      const owner = running();
      return wait(...args).then((value) => (owner?.wasInterrupted ? new Promise(() => {}) : value));
    };
    Object.assign(promised, { [name]: tied });
  }
};
