// @ts-check
// Makes OpenSSL take every random byte from the system call getrandom. It then has no state that two copies of a
// sandbox's memory could share, on any thread, even in a cell that is running when the copy is made.
//
// Node has no way to call OpenSSL's RAND_set_rand_method, and an image may have no compiler. So this file holds the few
// instructions that it takes. They copy themselves to memory of their own, so that no file stays in use.
"use strict";

const { Buffer } = require("node:buffer");
const { mkdtempSync, rmSync, writeFileSync } = require("node:fs");
const { constants, tmpdir } = require("node:os");
const process = require("node:process");
const library = require("./library.js");

// The layout of the code. The RAND_METHOD follows it in the copy, with bytes at 8, pseudorand at 32 and status at 40.
const [INSTALL, BYTES, STATUS, SET_METHOD_SLOT, CODE_SIZE] = [0, 128, 192, 248, 256];

/**
 * Each routine is a list of instructions, as hexadecimal bytes in the order of memory.
 * @typedef {import("./library.js").Processor & { install: string[], bytes: string[], status: string[] }} Routines
 */

/** @type {Record<string, Routines>} */
const processors = {
  x64: {
    machine: 62, absolute: 1, relative: 8,
    install: [
      // page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
      "31ff", //           xor edi, edi
      "be00100000", //     mov esi, 4096
      "ba03000000", //     mov edx, 3
      "41ba22000000", //   mov r10d, 0x22
      "4983c8ff", //       or r8, -1
      "4531c9", //         xor r9d, r9d
      "b809000000", //     mov eax, 9
      "0f05", //           syscall
      // Copy the code to the page, and fill in the method.
      "488d35d9ffffff", // lea rsi, [INSTALL]
      "4889c7", //         mov rdi, rax
      "b900010000", //     mov ecx, CODE_SIZE
      "f3a4", //           rep movsb
      "488d9080000000", // lea rdx, [rax + BYTES]
      "48895708", //       mov [rdi + 8], rdx
      "48895720", //       mov [rdi + 32], rdx
      "488d90c0000000", // lea rdx, [rax + STATUS]
      "48895728", //       mov [rdi + 40], rdx
      // mprotect(page, 4096, PROT_READ | PROT_EXEC)
      "4889c7", //         mov rdi, rax
      "be00100000", //     mov esi, 4096
      "ba05000000", //     mov edx, 5
      "b80a000000", //     mov eax, 10
      "0f05", //           syscall
      // return RAND_set_rand_method(page + CODE_SIZE)
      "4881c700010000", // add rdi, CODE_SIZE
      "ff67f8", //         jmp [rdi - 8]
    ],
    // int bytes(unsigned char *buffer, int size)
    bytes: [
      "4863f6", //         movsxd rsi, esi
      "4885f6", //   more: test rsi, rsi
      "7e38", //           jle STATUS
      "31d2", //           xor edx, edx
      "b83e010000", //     mov eax, 318 (getrandom)
      "0f05", //           syscall
      "4883f8fc", //       cmp rax, -EINTR
      "74ec", //           je more
      "4885c0", //         test rax, rax
      "7808", //           js fail
      "4801c7", //         add rdi, rax
      "4829c6", //         sub rsi, rax
      "ebdf", //           jmp more
      "31c0", //     fail: xor eax, eax
      "c3", //             ret
    ],
    status: [
      "b801000000", //     mov eax, 1
      "c3", //             ret
    ],
  },
  arm64: {
    machine: 183, absolute: 257, relative: 1027,
    install: [
      // The same steps as on x64.
      "000080d2", //       mov x0, 0
      "010082d2", //       mov x1, 4096
      "620080d2", //       mov x2, 3
      "430480d2", //       mov x3, 0x22
      "04008092", //       mov x4, -1
      "050080d2", //       mov x5, 0
      "c81b80d2", //       mov x8, 222 (mmap)
      "010000d4", //       svc 0
      "09ffff10", //       adr x9, INSTALL
      "0a2080d2", //       mov x10, CODE_SIZE
      "4a2100f1", // copy: subs x10, x10, 8
      "2b696af8", //       ldr x11, [x9, x10]
      "0b682af8", //       str x11, [x0, x10]
      "a1ffff54", //       b.ne copy
      "09000491", //       add x9, x0, CODE_SIZE
      "0b000291", //       add x11, x0, BYTES
      "2b0500f9", //       str x11, [x9, 8]
      "0c000391", //       add x12, x0, STATUS
      "2b3102a9", //       stp x11, x12, [x9, 32]
      "a20080d2", //       mov x2, 5
      "481c80d2", //       mov x8, 226 (mprotect)
      "010000d4", //       svc 0
      "e00309aa", //       mov x0, x9
      "30815ff8", //       ldur x16, [x9, -8]
      "00021fd6", //       br x16
    ],
    bytes: [
      "e90300aa", //       mov x9, x0
      "217c4093", //       sxtw x1, w1
      "3f0000f1", // more: cmp x1, 0
      "ad010054", //       b.le STATUS
      "e00309aa", //       mov x0, x9
      "020080d2", //       mov x2, 0
      "c82280d2", //       mov x8, 278 (getrandom)
      "010000d4", //       svc 0
      "1f1000b1", //       cmp x0, -EINTR
      "20ffff54", //       b.eq more
      "8000f8b7", //       tbnz x0, 63, fail
      "2901008b", //       add x9, x9, x0
      "210000cb", //       sub x1, x1, x0
      "f5ffff17", //       b more
      "00008052", // fail: mov w0, 0
      "c0035fd6", //       ret
    ],
    status: [
      "20008052", //       mov w0, 1
      "c0035fd6", //       ret
    ],
  },
};

/** Runs a library's initializer, and reports whether that worked. @param {Buffer} file @param {string} parent */
function load(file, parent) {
  let directory;
  try {
    directory = mkdtempSync(`${parent}/sandbox-kernel-`);
    writeFileSync(`${directory}/getrandom.so`, file);
    process.dlopen({ exports: {} }, `${directory}/getrandom.so`, constants.dlopen.RTLD_NOW);
    return true;
  } catch (error) {
    // Node finds out that the library is no addon only after it has loaded it, and then unloads it.
    return String(error).includes("did not self-register");
  } finally {
    if (directory) rmSync(directory, { recursive: true, force: true });
  }
}

/** Reports whether OpenSSL now uses getrandom. That takes a directory where a file may be written and run. */
exports.install = () => {
  const routines = processors[process.arch];
  if (!routines) return false;
  const code = Buffer.alloc(CODE_SIZE);
  code.write(routines.install.join(""), INSTALL, "hex");
  code.write(routines.bytes.join(""), BYTES, "hex");
  code.write(routines.status.join(""), STATUS, "hex");
  const file = library.build(routines, code, "RAND_set_rand_method", SET_METHOD_SLOT);
  return [tmpdir(), "/var/tmp", "/dev/shm"].some((parent) => load(file, parent));
};
