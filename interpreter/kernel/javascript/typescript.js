// @ts-check
// Turns a cell of TypeScript into JavaScript, without checking its types.
"use strict";

const { createRequire } = require("node:module");
const { dirname, join } = require("node:path");
const process = require("node:process");

/** Returns the package typescript, from the working directory or from among the global ones. */
function findCompiler() {
  const load = createRequire(join(process.cwd(), "cell"));
  const prefix = dirname(dirname(process.execPath));
  const paths = [process.cwd(), join(prefix, "lib"), "/usr/local/lib"];
  try {
    return load(load.resolve("typescript", { paths }));
  } catch {
    return undefined;
  }
}

/** Returns what strips a cell's types, or undefined if the image has nothing for it. */
exports.findStripper = () => {
  const ts = findCompiler();
  if (ts?.transpileModule) return (/** @type {string} */ code) => transpile(ts, code);
  const strip = /** @type {any} */ (require("node:module")).stripTypeScriptTypes;
  if (strip === undefined) return undefined;
  const { emitWarning } = process;
  process.emitWarning = () => {}; // Node's first use says that it is experimental
  strip("");
  process.emitWarning = emitWarning;
  return (/** @type {string} */ code) => strip(code);
};

/** @param {any} ts @param {string} code */
function transpile(ts, code) {
  // An import that this cell does not use may be for the next.
  const keepImports = parseInt(ts.version) < 5 ? "preserveValueImports" : "verbatimModuleSyntax";
  const compilerOptions = { target: "esnext", module: "esnext", alwaysStrict: false, [keepImports]: true };
  const { outputText, diagnostics } = ts.transpileModule(code, { compilerOptions, reportDiagnostics: true });
  const fault = diagnostics.find((/** @type {any} */ d) => d.file);
  if (fault) throw new SyntaxError(ts.flattenDiagnosticMessageText(fault.messageText, "\n"));
  return outputText.replace(/^export \{\};\n$/m, "");
}
