// Drives every tool of the server that the arguments start, with the official TypeScript client.
"use strict";

const assert = require("node:assert/strict");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const patient = { timeout: 600_000 };

async function drive(client) {
  const unused = new Set((await client.listTools()).tools.map((tool) => tool.name));
  async function call(name, input, expected, isError = false) {
    unused.delete(name);
    const result = await client.callTool({ name, arguments: input }, undefined, patient);
    assert.match(result.content[0].text, expected);
    assert.equal(result.isError ?? false, isError);
    return result.content.slice(1);
  }

  assert.match(client.getInstructions(), /start at \/workspace/);
  await call("list_files", {}, /^\.git\/\nnotes \(6 bytes\)$/);
  await call("write_file", { path: "sales.csv", content: "city,sold\nOslo,2\nLima,4\nOslo,3\n" }, /Wrote 31 bytes/);
  await call("edit_file", { path: "notes", old_text: "first", new_text: "second" }, /line 1/);
  await call("run_code", { code: "import pandas\nsales = pandas.read_csv('sales.csv')\nsales.groupby('city').sum()" },
    /Oslo +5/);
  const [plot] = await call("run_code", { code: "sales.plot.bar();" }, /Figure/);
  assert.equal(plot.mimeType, "image/png");
  assert.equal(Buffer.from(plot.data, "base64").toString("latin1", 1, 4), "PNG");
  await call("run_code", { code: "6 * 7", language: "javascript" }, /42/);
  await call("run_command", { command: "curl -sf https://denied.test" }, /egress to denied\.test:443 denied/, true);

  await call("snapshot", {}, /snapshot-1/);
  await call("run_command", { command: "rm notes && seq 100000" }, /\d+ bytes left out/);
  await call("run_code", { code: "del sales" }, /showed nothing/);
  await call("rollback", { snapshot: "snapshot-1" }, /as they were/);
  await call("read_file", { path: "notes" }, /^second\n$/);
  await call("run_command", { command: "curl -sf https://still-denied.test" },
    /egress to still-denied\.test:443 denied/, true);

  const cancel = new AbortController();
  const runaway = client.callTool(
    { name: "run_code", arguments: { code: "open('/tmp/spinning', 'w')\nwhile True: pass", timeout_seconds: 600 } },
    undefined,
    { ...patient, signal: cancel.signal },
  );
  await call("run_command", { command: "until [ -e /tmp/spinning ]; do sleep 0.01; done" }, /status 0/);
  cancel.abort();
  await assert.rejects(runaway);
  await call("run_code", { code: "len(sales)" }, /^\[value\]\n3$/);

  await call("shell", { command: "cd /tmp" }, /in \/tmp/);
  await call("glob", { pattern: "**/*.csv" }, /^sales\.csv$/);
  await call("grep", { pattern: "Lima" }, /^sales\.csv:3:Lima,4$/);
  const started = await client.callTool({ name: "start_job", arguments: { command: "sleep 600" } });
  const job = Number(started.content[0].text.match(/\d+/)[0]);
  unused.delete("start_job");
  await call("job_output", { job }, /is running/);
  await call("stop_job", { job }, /has ended/);

  await call("show_patch", {}, /-first\n\+second\n[^]*\+Lima,4/);
  assert.deepEqual([...unused], []);
}

async function main([command, ...args]) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StdioClientTransport({ command, args, env: process.env }), patient);
  try {
    await drive(client);
  } finally {
    await client.close();
  }
}

main(process.argv.slice(2));
