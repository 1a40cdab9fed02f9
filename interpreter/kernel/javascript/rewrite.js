// @ts-check
// Rewrites what a cell cannot do as it stands: imports, and constants that a later cell may declare anew.
"use strict";

const { Script } = require("node:vm");

// IMPORTER names the function that stands in for import. It is as long as the keyword, so that columns stay right.
exports.IMPORTER = "$mport";

const IMPORT = /(?<![\w$#])import(?:(?=\s*\()|\s*(?:([\w$*{][\w$*{},\s]*?)\s*from\s*)?("[^"\n]*"|'[^'\n]*'))/g;

/** @param {string} code */
function compiles(code) {
  try {
    new Script(`(async () => {${code}\n})`);
    return true;
  } catch {
    return false;
  }
}

/** @param {string} clause such as `a, { b as c }` @param {string} source */
function declaration(clause, source) {
  const module = `await ${exports.IMPORTER}(${source})`;
  const bindings = (clause.match(/\{[^}]*\}|[^,\s][^,]*/g) ?? []).map((part) => {
    if (part.startsWith("{")) return part.replace(/\s+as\s+/g, ": ");
    return part.startsWith("*") ? part.replace(/\*\s*as/, "") : `{ default: ${part} }`;
  });
  if (bindings.length === 0) return `void ${module};`;
  return `const ${bindings.map((binding) => `${binding} = ${module}`).join(", ")};`;
}

/**
 * Node's own parser tells an import from the same words in a string, a comment or a
 * property's name: only there could another reserved word take its place.
 * @param {string} code
 */
function rewriteImports(code) {
  /** @param {string} _match @param {string | undefined} clause @param {string | undefined} source */
  const translate = (_match, clause, source) => (source ? declaration(clause ?? "", source) : exports.IMPORTER);
  /** @param {number} probed */
  const probe = (probed) =>
    code.replace(IMPORT, (match, clause, source, at) =>
      at === probed ? "enum" + match.slice("import".length) : translate(match, clause, source),
    );
  return code.replace(IMPORT, (match, clause, source, at) =>
    compiles(probe(at)) ? match : translate(match, clause, source),
  );
}

/**
 * V8 lets a name be declared again only with the same keyword, so each const at the top
 * level becomes a let. It is at the top if whole statements come before it.
 * @param {string} code
 */
function rewriteConstants(code) {
  let lastTop = 0;
  return code.replace(/(?<![\w$#.])const(?![\w$])/g, (keyword, at) => {
    const before = code.slice(lastTop, at);
    if (!compiles(before) || compiles(before + "enum")) return keyword;
    lastTop = at;
    return "let  ";
  });
}

/** @param {string} code */
exports.rewrite = (code) => rewriteConstants(rewriteImports(code));
