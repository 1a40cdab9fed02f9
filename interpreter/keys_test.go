package interpreter_test

import (
	"encoding/json"
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/interpreter"
)

// jsKeys defines keys, which draws on OpenSSL in each way that a cell can. Each draw comes from a generator that has
// been used before the fork. With one thread in libuv's pool, two forks that share them give the same results.
const jsKeys = `
const crypto = require('crypto'), fs = require('fs'), { promisify } = require('util')
const exported = (pair) => pair.publicKey.export({ type: 'spki', format: 'der' }).toString('hex')
const clientHello = () => new Promise((resolve) => {
  const write = (hello) => resolve(hello.subarray(11, 43).toString('hex'))
  require('tls').connect({ socket: new (require('stream').Duplex)({ read() {}, write }) })
})
const keys = async () => JSON.stringify({
  generateKeyPairSync: exported(crypto.generateKeyPairSync('ed25519')),
  createECDH: crypto.createECDH('prime256v1').generateKeys('hex'),
  generatePrimeSync: String(crypto.generatePrimeSync(128, { bigint: true })),
  generateKeySync: crypto.generateKeySync('hmac', { length: 128 }).export().toString('hex'),
  tls: await clientHello(),
  generateKeyPair: exported(await promisify(crypto.generateKeyPair)('x25519', {})),
  generatePrime: String(await promisify(crypto.generatePrime)(128, { bigint: true })),
  subtle: crypto.KeyObject.from(
    await crypto.webcrypto.subtle.generateKey({ name: 'AES-GCM', length: 128 }, true, ['encrypt']),
  ).export().toString('hex'),
})
await keys()`

// pythonKeys does the same with ssl, and with a second copy of OpenSSL such as a wheel brings.
const pythonKeys = `
import ctypes, json, shutil, ssl
system = next(line.split()[-1] for line in open('/proc/self/maps') if 'libcrypto' in line)
bundled = ctypes.CDLL(shutil.copy(system, '/tmp/libcrypto-of-a-wheel.so'), 8)  # RTLD_DEEPBIND
def keys():
    drawn, hello = ctypes.create_string_buffer(16), ssl.MemoryBIO()
    assert bundled.RAND_priv_bytes(drawn, 16) == 1
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), hello, server_hostname='a').do_handshake()
    except ssl.SSLWantReadError:
        return json.dumps({'python tls': hello.read()[11:43].hex(), 'python wheel': drawn.raw.hex()})
keys()`

// twoForks runs prepare in a sandbox, and then draw in each of two copies of its memory. No draw may be alike.
func twoForks(t *testing.T, prepare func(sandbox.Sandbox), draw func(sandbox.Sandbox) map[string]string) {
	cfg := exampletest.Config(t)
	cfg.MemoryDir = testenv.MemoryDir(t)
	sb := create(t, open(t, cfg), sandbox.Spec{
		Persistence: sandbox.Memory, Isolation: cfg.Providers[0].Isolation(), Limits: sandbox.Limits{Memory: 512 << 20},
	})
	prepare(sb)
	forks, err := sb.Fork(t.Context(), 2, sandbox.ForkOptions{Memory: true})
	require.NoError(t, err)
	first, second := draw(forks[0]), draw(forks[1])
	for name := range first {
		assert.NotEqual(t, first[name], second[name], name)
	}
}

func parseDraws(t *testing.T, printed interpreter.Execution) (draws map[string]string) {
	require.NoError(t, json.Unmarshal([]byte(printed.Stdout), &draws), "%+v", printed)
	require.NotEmpty(t, draws)
	return draws
}

func startWithKeys(t *testing.T, sb sandbox.Sandbox, name, nodeOptions string) {
	env := map[string]string{"UV_THREADPOOL_SIZE": "1", "NODE_OPTIONS": nodeOptions}
	start(t, sb, interpreter.Options{Name: name, Language: interpreter.JavaScript, Env: env}).value(t, jsKeys)
}

func TestForksMakeTheirOwnKeys(t *testing.T) {
	t.Parallel()
	twoForks(t, func(sb sandbox.Sandbox) {
		start(t, sb, interpreter.Options{Name: "py"}).value(t, pythonKeys)
		startWithKeys(t, sb, "js", "")
		startWithKeys(t, sb, "busy", "")
		// This cell never yields, so it cannot hear that it has been forked.
		reopen(t, sb, "busy").begin(t.Context(), t, `console.log('started')
			while (!fs.existsSync('/tmp/go')) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10)
			var busy = exported(crypto.generateKeyPairSync('ed25519'))`)
	}, func(sb sandbox.Sandbox) map[string]string {
		require.NoError(t, sb.Files().WriteFile(t.Context(), "/tmp/go", nil, 0))
		draws := parseDraws(t, reopen(t, sb, "js").run(t, "console.log(await keys())"))
		maps.Copy(draws, parseDraws(t, reopen(t, sb, "busy").run(t, "console.log(JSON.stringify({ busy }))")))
		maps.Copy(draws, parseDraws(t, reopen(t, sb, "py").run(t, "print(keys())")))
		return draws
	})
}

func TestForksMakeTheirOwnKeysWhereNodeLoadsNoLibrary(t *testing.T) {
	if !testenv.Full() {
		t.Skip("each fork starts 132 threads; set SANDBOX_TEST_FULL")
	}
	t.Parallel()
	twoForks(t, func(sb sandbox.Sandbox) {
		startWithKeys(t, sb, "js", "--no-addons")
	}, func(sb sandbox.Sandbox) map[string]string {
		return parseDraws(t, reopen(t, sb, "js").run(t, "console.log(await keys())"))
	})
}
