// Drives the server with E2B's JavaScript SDKs. Both of their URLs must be on loopback.
const assert = require('node:assert/strict')
const http = require('node:http')
const { after, test } = require('node:test')
const { Sandbox, Volume, CommandExitError, NotFoundError, TimeoutError } = require('e2b')
const { Sandbox: Interpreter } = require('@e2b/code-interpreter')

const api = new URL(process.env.E2B_API_URL)
assert.equal(api.hostname, '127.0.0.1')
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL)

// After a call that has failed, the SDK's timer would keep this process for a minute.
after(() => setTimeout(() => process.exit(), 500).unref())

async function start(t, kind = Sandbox, options = {}) {
  const sb = await kind.create(options)
  t.after(() => sb.kill())
  return sb
}

async function until(done) {
  while (!(await done())) await new Promise((resolve) => setTimeout(resolve, 20))
}

const output = async (sb, command, options) => (await sb.commands.run(command, options)).stdout.trim()

// The guest's name goes in the header, so that no resolver is asked.
function fromPort(sb, port, headers) {
  return new Promise((resolve, reject) => {
    http.get({ host: api.hostname, port: api.port,
      headers: { ...headers, host: sb.getHost(port) } }, async (response) => {
      resolve({ status: response.statusCode, text: Buffer.concat(await response.toArray()).toString() })
    }).on('error', reject)
  })
}

test('commands and terminals', async (t) => {
  const sb = await start(t, Sandbox, { envs: { A: 'sandbox' } })
  assert.equal(await output(sb, 'echo $USER $PWD $A $B $(sudo id -u)', { envs: { B: 'command' } }),
    'user /home/user sandbox command 0')
  assert.equal(await output(sb, 'echo $HOME $PWD', { user: 'root' }), '/root /root')
  await assert.rejects(sb.commands.run('echo no >&2; exit 3'),
    (e) => e instanceof CommandExitError && e.exitCode === 3 && e.stderr === 'no\n')
  await assert.rejects(sb.commands.run('sleep 600', { timeoutMs: 300 }), TimeoutError)
  await assert.rejects(sb.commands.run('true', { cwd: '/absent' }), /absent/)
  await assert.rejects(sb.commands.run('true', { user: 'nobody-here' }), /nobody-here/)

  const cat = await sb.commands.run('cat', { background: true, stdin: true })
  await until(async () => (await sb.commands.list()).length === 1)
  assert.equal((await sb.commands.list())[0].pid, cat.pid)
  await cat.disconnect()
  const again = await sb.commands.connect(cat.pid)
  await sb.commands.sendStdin(cat.pid, 'é')
  await sb.commands.closeStdin(cat.pid)
  assert.equal((await again.wait()).stdout, 'é')
  assert.equal(await sb.commands.kill(cat.pid), false)

  let screen = ''
  const terminal = await sb.pty.create({ cols: 80, rows: 24, onData: (data) => { screen += Buffer.from(data) } })
  await sb.pty.resize(terminal.pid, { cols: 101, rows: 33 })
  await sb.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /33 101/)
})

test('files', async (t) => {
  const sb = await start(t)
  const events = []
  const watch = await sb.files.watchDir('~', (event) => events.push(`${event.type} ${event.name}`))
  const large = Uint8Array.from({ length: 3 << 20 }, (_, i) => i % 251)
  await sb.files.write([{ path: 'a/b "c".txt', data: 'text' }, { path: 'empty', data: '' }],
    { metadata: { kind: 'note' } })
  await sb.files.write('large', large.buffer, { gzip: true })
  assert.deepEqual(await sb.files.read('large', { format: 'bytes' }), large)
  assert.equal(await sb.files.read('empty'), '')
  await until(() => events.includes('write empty'))
  await watch.stop()

  const [entry] = await sb.files.list('a')
  assert.deepEqual([entry.owner, entry.size, entry.mode, entry.metadata], ['user', 4, 0o644, { kind: 'note' }])
  assert.equal((await sb.files.rename('a', 'x/y')).path, '/home/user/x/y')
  assert.deepEqual([await sb.files.makeDir('x'), await sb.files.exists('a')], [false, false])
  await assert.rejects(sb.files.read('a'), NotFoundError)
  await sb.files.write('/app/src/new', '')
  assert.equal(await output(sb, 'stat -c %U /app /app/src /app/src/new /etc | xargs'), 'user user user root')

  const form = new FormData()
  form.append('file', 'signed')
  assert.equal((await fetch(await sb.uploadUrl('up'), { method: 'POST', body: form })).status, 200)
  const url = await sb.downloadUrl('up', { useSignatureExpiration: 600 })
  assert.equal(await (await fetch(url)).text(), 'signed')
  assert.equal((await fetch(url.replace('path=up', 'path=empty'))).status, 401)
  assert.equal((await fetch(url, { method: 'POST', body: form })).status, 401)
  assert.equal((await fetch(await sb.downloadUrl('up', { useSignatureExpiration: -5 }))).status, 401)
})

test('pause, fork, snapshots and ports', async (t) => {
  const metadata = { job: 'a=b&c %20' }
  const sb = await start(t, Sandbox, { metadata, envs: { A: 'kept' } })
  const server = await sb.commands.run('echo served >index.html; exec python3 -m http.server 8000',
    { background: true, timeoutMs: 0 })
  const page = (box) => fromPort(box, 8000, { 'e2b-traffic-access-token': box.trafficAccessToken })
  await until(async () => (await page(sb)).status === 200)
  assert.equal((await fromPort(sb, 8000)).status, 403)

  assert.equal(await sb.pause(), true)
  assert.equal(await sb.isRunning(), false)
  const listed = await Sandbox.list({ query: { metadata, state: ['paused'] } }).nextItems()
  assert.deepEqual(listed.map((info) => info.sandboxId), [sb.sandboxId])
  await sb.connect()
  assert.ok((await sb.getMetrics())[0].memUsed > 0)

  const [fork] = await sb.fork()
  t.after(() => fork.kill())
  await fork.pause()
  await fork.connect()
  const { snapshotId } = await sb.createSnapshot({ name: 'serving' })
  const copy = await Sandbox.create('serving')
  t.after(() => copy.kill())
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
  for (const box of [sb, fork, copy]) {
    assert.deepEqual([(await page(box)).text, await output(box, 'echo $A')], ['served\n', 'kept'])
  }

  assert.equal(await fork.commands.kill(server.pid), true)
  await sb.pause({ keepMemory: false })
  await sb.connect()
  assert.deepEqual([await sb.commands.list(), await sb.files.read('index.html')], [[], 'served\n'])
})

test('timeouts and volumes', async (t) => {
  const volume = await Volume.create('shared')
  const first = await start(t, Sandbox, { volumeMounts: { '/data': volume } })
  await first.files.write('/data/file', 'outlasts it')
  await first.setTimeout(1000)
  await until(() => first.getInfo().then(() => false, () => true))

  const second = await start(t, Sandbox, { volumeMounts: { '/data': volume }, timeoutMs: 1000,
    lifecycle: { onTimeout: 'pause', autoResume: true } })
  await until(async () => (await second.getInfo()).state === 'paused')
  assert.equal(await second.files.read('/data/file'), 'outlasts it')
  await second.kill()
  assert.equal(await Volume.destroy(volume.volumeId), true)
})

test('network rules', async (t) => {
  const sb = await start(t)
  const reached = () => output(sb,
    'for host in open.test asked.test; do curl -so /dev/null -w "%{http_code} " $host; done')
  assert.equal(await reached(), '200 403')
  await sb.updateNetwork({ allowOut: ['asked.test'], denyOut: ['0.0.0.0/0'] })
  await sb.pause()
  await sb.connect()
  assert.equal(await reached(), '403 200')
  await assert.rejects(sb.updateNetwork({ allowOut: ['other.test'] }), /does not allow egress to other.test/)
})

test('the interpreter', async (t) => {
  const sb = await start(t, Interpreter)
  const lines = []
  const cell = await sb.runCode('x = 6; print("a"); x * 7', { onStdout: (message) => lines.push(message.line) })
  assert.deepEqual([cell.text, lines.join(''), cell.executionCount], ['42', 'a\n', 1])
  assert.equal((await sb.runCode('y')).error.name, 'NameError')

  const context = await sb.createCodeContext({ language: 'javascript', cwd: '/tmp' })
  await sb.runCode('const x = process.cwd()', { context })
  assert.match((await sb.runCode('x', { context })).text, /\/tmp/)
  assert.deepEqual((await sb.listCodeContexts()).map((c) => c.language), ['python', 'javascript', 'javascript'])
  await sb.restartCodeContext(context)
  assert.equal((await sb.runCode('x', { context })).error.name, 'ReferenceError')
  await sb.removeCodeContext(context)
  await assert.rejects(sb.runCode('1', { context }))
  assert.match((await sb.runCode('1', { language: 'java' })).error.value, /java/)
})
