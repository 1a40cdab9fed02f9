// @ts-check
// Turns values into results, and exceptions into errors.
"use strict";

const { Buffer } = require("node:buffer");
const { inspect, isDeepStrictEqual, types } = require("node:util");
const channel = require("./channel.js");

const MAX_TEXT = 256 << 10;
const MAX_ERROR_TEXT = 64 << 10;
const MAX_JSON = 1000 << 10;
const MAX_FILE = 10 << 20;
const HIDDEN_FRAME = /^\s+at .*(<kernel>|\[eval\]|\bnode:|new Promise \(<anonymous>\))/;
const SIGNATURES = { png: "89504e470d0a1a0a", jpeg: "ffd8ff", pdf: "255044462d" };

const { parse, stringify } = JSON;

/** @param {string} text @param {number} limit */
function shorten(text, limit) {
  if (text.length <= limit) return text;
  return `${text.slice(0, limit / 2)}\n[${text.length - limit} characters left out]\n${text.slice(-limit / 2)}`;
}

/** @param {unknown} value @returns {Record<string, unknown>} */
function formsOf(value) {
  if (types.isUint8Array(value)) {
    const start = Buffer.from(value.subarray(0, 8)).toString("hex");
    const [name] = Object.entries(SIGNATURES).find(([, signature]) => start.startsWith(signature)) ?? [];
    if (name && value.length <= MAX_FILE) return { [name]: Buffer.from(value).toString("base64") };
    if (name) channel.warn(`[the result's ${name} is left out: it has ${value.length} bytes]`);
    return {};
  }
  if (typeof value !== "object" || value === null) return {};
  try {
    const text = stringify(value);
    const json = text.length <= MAX_JSON && parse(text);
    return isDeepStrictEqual(json, value) ? { json } : {};
  } catch {
    return {}; // the value is not plain data
  }
}

/** @param {unknown} value @param {boolean} isMain */
exports.show = (value, isMain) => {
  channel.send("result", { isMain, text: shorten(inspect(value, { depth: 4 }), MAX_TEXT), ...formsOf(value) });
};

/** @param {unknown} thrown */
exports.describe = (thrown) => {
  try {
    const isError = types.isNativeError(thrown) || thrown instanceof Error;
    const lines = inspect(thrown).split("\n");
    const kept = lines.flatMap((line) => {
      if (!HIDDEN_FRAME.test(line)) return [line];
      return line.endsWith(" {") ? ["{"] : []; // that brace opens the error's own properties
    });
    const plainText = typeof thrown === "string" ? thrown : lines.join("\n");
    return {
      name: isError ? String(thrown.name).slice(0, 256) : "Error",
      value: shorten(isError ? String(thrown.message) : plainText, MAX_ERROR_TEXT),
      traceback: shorten(kept.join("\n"), MAX_ERROR_TEXT),
    };
  } catch {
    return { name: "Error", value: "<unprintable>", traceback: "" };
  }
};
