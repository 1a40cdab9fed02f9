// @ts-check
// Builds the smallest ELF shared library that runs some code when it is loaded, and imports one function.
"use strict";

const { Buffer } = require("node:buffer");

/**
 * @typedef {object} Processor
 * @property {number} machine its number in an ELF header
 * @property {number} absolute the relocation that stores a symbol's address
 * @property {number} relative the relocation that stores an address in the library
 */

// Where each part lies in the file, which is loaded whole as one segment.
const at = {
  segments: 0x40, dynamic: 0x100, hash: 0x200, symbols: 0x220, names: 0x260, relocations: 0x2c0, initializers: 0x2f0,
  code: 0x300,
};
const [HEADER_SIZE, SEGMENT_SIZE, SYMBOL_SIZE, RELOCATION_SIZE] = [64, 56, 24, 24];
const [SHARED_OBJECT, GLOBAL_FUNCTION] = [3, 0x12];
const [PT_LOAD, PT_DYNAMIC, PT_GNU_STACK] = [1, 2, 0x6474e551];
const [READ_WRITE, READ_WRITE_EXECUTE] = [6, 7];
const [DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT, DT_STRSZ, DT_SYMENT] = [4, 5, 6, 7, 8, 9, 10, 11];
const [DT_INIT_ARRAY, DT_INIT_ARRAYSZ] = [25, 27];

/** Encodes numbers that are each width bytes, little-endian. @param {number} width @param {number[]} numbers */
function fields(width, ...numbers) {
  const bytes = Buffer.alloc(width * numbers.length);
  numbers.forEach((number, i) => bytes.writeUIntLE(number, i * width, Math.min(width, 6)));
  return bytes;
}

/** @param {number} type @param {number} flags @param {number} start @param {number} size @param {number} alignment */
function segment(type, flags, start, size, alignment) {
  return Buffer.concat([fields(4, type, flags), fields(8, start, start, start, size, size, alignment)]);
}

/** @param {number} target @param {number} type @param {number} symbol @param {number} addend */
function relocation(target, type, symbol, addend) {
  return Buffer.concat([fields(8, target), fields(4, type, symbol), fields(8, addend)]);
}

/**
 * @param {Processor} processor
 * @param {Buffer} code which runs from its first byte
 * @param {string} imported the function whose address the loader is to store in code
 * @param {number} slot where in code that goes
 * @returns {Buffer}
 */
exports.build = (processor, code, imported, slot) => {
  const file = Buffer.alloc(at.code + code.length);
  /** @param {number} offset @param {Buffer[]} parts */
  const put = (offset, ...parts) => Buffer.concat(parts).copy(file, offset);
  const names = Buffer.from(`\0${imported}\0`);

  put(0, Buffer.from("\x7fELF"), fields(1, 2, 1, 1)); // 64 bits, little-endian, version 1
  put(16, fields(2, SHARED_OBJECT, processor.machine), fields(4, 1), fields(8, 0, at.segments, 0), fields(4, 0));
  put(52, fields(2, HEADER_SIZE, SEGMENT_SIZE, 3));
  put(
    at.segments,
    segment(PT_LOAD, READ_WRITE_EXECUTE, 0, file.length, 0x10000),
    segment(PT_DYNAMIC, READ_WRITE, at.dynamic, at.hash - at.dynamic, 8),
    segment(PT_GNU_STACK, READ_WRITE, 0, 0, 16),
  );
  put(
    at.dynamic,
    fields(8, DT_HASH, at.hash),
    fields(8, DT_STRTAB, at.names, DT_STRSZ, names.length),
    fields(8, DT_SYMTAB, at.symbols, DT_SYMENT, SYMBOL_SIZE),
    fields(8, DT_RELA, at.relocations, DT_RELASZ, 2 * RELOCATION_SIZE, DT_RELAENT, RELOCATION_SIZE),
    fields(8, DT_INIT_ARRAY, at.initializers, DT_INIT_ARRAYSZ, 8),
  );
  put(at.hash, fields(4, 1, 2)); // one empty bucket, and two symbols of which the first is always blank
  put(at.symbols + SYMBOL_SIZE, fields(4, 1), fields(1, GLOBAL_FUNCTION));
  put(at.names, names);
  put(
    at.relocations,
    relocation(at.initializers, processor.relative, 0, at.code),
    relocation(at.code + slot, processor.absolute, 1, 0),
  );
  put(at.code, code);
  return file;
};
