package e2b_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/server/e2b"
	"github.com/sandbox/sandbox/snapshot"
)

func TestEachTenantHasItsOwnLimits(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) {
		o.Limits = e2b.Limits{Sandboxes: 2, Snapshots: 1, Volumes: 1, Upload: 1000}
	})
	var creations sync.WaitGroup
	for range 4 {
		creations.Go(func() {
			f.ask("POST /sandboxes", `{"templateID": "base"}`, "X-Api-Key", aliceKey, "Idempotency-Key", "once").
				must(t, http.StatusCreated)
		})
	}
	creations.Wait()
	f.ask("POST /sandboxes", `{"templateID": "base", "allow_internet_access": false}`, "X-Api-Key", aliceKey,
		"Idempotency-Key", "once").must(t, http.StatusConflict)
	f.as(aliceKey, "GET /volumes?unknown=1", "").must(t, http.StatusNotImplemented)
	b := f.create(aliceKey, "")
	f.as(aliceKey, "POST /sandboxes", `{"templateID": "base"}`).must(t, http.StatusTooManyRequests)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/fork", "").must(t, http.StatusTooManyRequests)
	f.create(bobKey, "")

	first := f.as(aliceKey, "GET /v2/sandboxes?limit=1", "")
	second := f.as(aliceKey, "GET /v2/sandboxes?limit=1&nextToken="+first.header.Get("X-Next-Token"), "")
	assert.Contains(t, first.text, b.ID)
	assert.NotContains(t, second.text, b.ID)
	assert.Contains(t, second.text, "sandboxID")
	assert.Empty(t, second.header.Get("X-Next-Token"))

	for i, name := range []string{"one", "one", "two"} {
		f.as(aliceKey, "POST /sandboxes/"+b.ID+"/snapshots", fmt.Sprintf(`{"name": %q, "memory": false}`, name)).
			must(t, []int{201, 201, 429}[i])
		f.as(aliceKey, "POST /volumes", fmt.Sprintf(`{"name": %q}`, name)).must(t, []int{201, 409, 429}[i])
	}

	b.call("POST /files?path=/file", "old").must(t, http.StatusOK)
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(make([]byte, 100_000))
	require.NoError(t, w.Close())
	b.call("POST /files?path=/file", strings.Repeat("x", 1001)).must(t, http.StatusRequestEntityTooLarge)
	b.call("POST /files?path=/file", packed.String(), "Content-Encoding", "gzip").must(t, http.StatusRequestEntityTooLarge)
	b.call("POST /files?path=/file", "--b\r\nContent-Disposition: form-data; name=file\r\n\r\ncut",
		"Content-Type", "multipart/form-data; boundary=b").must(t, http.StatusBadRequest)
	assert.Equal(t, "old", b.call("GET /files?path=/file", "").text)
}

func TestTooManyRequestsAreRefused(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Requests = 2 })
	refused := f.as(aliceKey, "GET /volumes", "")
	for refused.status == http.StatusOK {
		refused = f.as(aliceKey, "GET /volumes", "")
	}
	assert.Equal(t, "1", refused.must(t, http.StatusTooManyRequests).header.Get("Retry-After"))
	f.as(bobKey, "GET /volumes", "").must(t, http.StatusOK)
}

func TestAShutdownPausesAndARestartFindsOnTheTaggedEngine(t *testing.T) {
	f := newFixture(t, nil)
	b, killed := f.create(aliceKey, ""), f.create(aliceKey, "")
	b.call("POST /files?path=/file", "kept").must(t, http.StatusOK)
	f.as(aliceKey, "DELETE /sandboxes/"+killed.ID, "").must(t, http.StatusNoContent)
	_, err := e2b.New(t.Context(), f.manager, f.opts)
	require.ErrorIs(t, err, sandbox.ErrInUse)

	stalled, feed := io.Pipe()
	var client sync.WaitGroup
	client.Go(func() {
		if response, err := f.web.Client().
			Do(f.request("POST /files?path=/file", stalled, "E2b-Sandbox-Id", b.ID, "X-Access-Token", b.Access)); err == nil {
			assert.NotEqual(t, http.StatusOK, response.StatusCode)
			response.Body.Close()
		}
	})
	_, err = feed.Write(make([]byte, 16<<20)) // more than the sockets hold, so it is being read
	require.NoError(t, err)
	require.NoError(t, f.server.Shutdown(t.Context()))
	feed.Close()
	client.Wait()
	f.web.Close()

	f.start()
	listed := f.as(aliceKey, "GET /v2/sandboxes?state=paused", "").text
	assert.Contains(t, listed, b.ID)
	assert.NotContains(t, listed, killed.ID)
	b.call("GET /health", "").must(t, http.StatusBadGateway)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/pause", "").must(t, http.StatusConflict)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/connect", "").must(t, http.StatusCreated)
	assert.Equal(t, "kept", b.call("GET /files?path=/file", "").text)
	assert.Contains(t, b.call("POST /filesystem.Filesystem/ListDir", `{"path": "/"}`).text, `"name":"file"`)
}

func TestARestartPinsASnapshotThatACrashLeftUnpinned(t *testing.T) {
	f := newFixture(t, nil)
	f.as(aliceKey, "POST /sandboxes/"+f.create(aliceKey, "").ID+"/snapshots", `{"memory": false}`).
		must(t, http.StatusCreated)
	alice, err := f.manager.In("a")
	require.NoError(t, err)
	store, err := alice.Snapshots()
	require.NoError(t, err)
	all, err := store.List(t.Context())
	require.NoError(t, err)
	taken := all[slices.IndexFunc(all, func(info snapshot.Info) bool { return info.Pinned })].ID
	require.NoError(t, store.Unpin(t.Context(), taken))
	require.NoError(t, f.server.Shutdown(t.Context()))
	f.web.Close()

	f.start()
	info, err := store.Get(t.Context(), taken)
	require.NoError(t, err)
	assert.True(t, info.Pinned)
}

func TestBadOptionsAreNamed(t *testing.T) {
	f := newFixture(t, nil)
	for complaint, spoil := range map[string]func(*e2b.Options){
		"no API key":     func(o *e2b.Options) { o.Keys = nil },
		"a host's name":  func(o *e2b.Options) { o.Domain = "*.guests.test" },
		"give it a unit": func(o *e2b.Options) { o.Ceiling.Memory = 4096 },
		"at least 16":    func(o *e2b.Options) { o.Keys = map[string]string{"a": ""} },
		"the same API":   func(o *e2b.Options) { o.Keys = map[string]string{"a": aliceKey, "b": aliceKey} },
		`template "bad"`: func(o *e2b.Options) { o.Templates = map[string]e2b.Template{"bad": {}} },
	} {
		opts := f.opts
		opts.Dir = t.TempDir()
		spoil(&opts)
		_, err := e2b.New(t.Context(), f.manager, opts)
		assert.ErrorContains(t, err, complaint)
	}
}

func TestWhatARequestMayAskFor(t *testing.T) {
	f := newFixture(t, nil)
	b := f.create(aliceKey, "")
	list := func(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }
	create := func(members string) answer {
		return f.as(aliceKey, "POST /sandboxes", `{"templateID": "base", `+members+`}`)
	}
	for complaint, got := range map[string]answer{
		"between 1 and 100": f.as(aliceKey, "POST /sandboxes/"+b.ID+"/fork", `{"count": 101}`),
		"up to 128 letters": f.as(aliceKey, "POST /sandboxes/"+b.ID+"/snapshots",
			`{"name": "`+strings.Repeat("x", 129)+`"}`),
		"longer than 256 bytes": f.ask("POST /sandboxes", `{"templateID": "base"}`, "X-Api-Key", aliceKey,
			"Idempotency-Key", strings.Repeat("x", 257)),
		"1000 hosts": create(`"network": {"denyOut": ` + list(`"a.test"`, 1001) + `}`),
		"16 mounts":  create(`"volumeMounts": ` + list(`{}`, 17)),
		"path":       b.call("GET /files?path=/"+strings.Repeat("x", 8<<10), ""),
	} {
		assert.Contains(t, got.must(t, http.StatusBadRequest).text, complaint)
	}

	for range 64 {
		b.call("POST /filesystem.Filesystem/CreateWatcher", `{"path": "/bin"}`).must(t, http.StatusOK)
	}
	assert.Contains(t, b.call("POST /filesystem.Filesystem/CreateWatcher", `{"path": "/bin"}`).
		must(t, http.StatusTooManyRequests).text, "64 watchers")

	for i := range 32 {
		b.startIdle(fmt.Sprintf(`interpreter:{"v":1,"id":"c%d","language":"python","dir":"/"}`, i))
	}
	for _, route := range []string{"POST /contexts", "POST /execute"} {
		assert.Contains(t, b.call(route, "{}").must(t, http.StatusTooManyRequests).text, "32 contexts")
	}
}

func TestATenantsBodiesAndResultsShareItsMemory(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) {
		o.Templates["base"] = e2b.Template{Spec: sandbox.Spec{Image: testenv.DirImage(t, "interpreter"), Dir: "/tmp"}}
	})
	b := f.create(aliceKey, "")
	f.server.UseUpMemory(10_000)
	padding := strings.Repeat(" ", 6000)
	for range 3 { // each gives its share back
		b.call("POST /filesystem.Filesystem/Stat", padding+`{"path": "/"}`).must(t, http.StatusOK)
	}
	assert.Equal(t, "1", f.as(aliceKey, "POST /volumes", padding+padding).must(t, http.StatusTooManyRequests).
		header.Get("Retry-After"))
	b.call("POST /filesystem.Filesystem/Stat", padding+padding).must(t, http.StatusTooManyRequests)
	b.call("POST /filesystem.Filesystem/Stat", "small", "Content-Encoding", "gzip").must(t, http.StatusTooManyRequests)
	b.call("POST /files?path=/tmp/file", padding+padding).must(t, http.StatusOK)
	assert.Contains(t, b.call("POST /execute", `{"code": "kept = 42\nwhile True: display('x' * 1000)"}`).text,
		"256 MiB of bodies and results")
	assert.Contains(t, b.call("POST /execute", `{"code": "kept"}`).text, `"text":"42"`)
}

// startCommand returns the first message of the stream, and leaves the command running.
func (b box) startCommand(process string) string {
	message := `{"process": ` + process + `}`
	envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	response, err := b.web.Client().Do(b.request("POST /process.Process/Start", bytes.NewReader(envelope),
		"Content-Type", "application/connect+json", "E2b-Sandbox-Id", b.ID, "X-Access-Token", b.Access))
	require.NoError(b, err)
	defer response.Body.Close()
	_, err = io.CopyN(io.Discard, response.Body, 5)
	require.NoError(b, err)
	var first json.RawMessage
	require.NoError(b, json.NewDecoder(response.Body).Decode(&first))
	return string(first)
}

func TestTheLibrarysLimitsAreTheClientsFault(t *testing.T) {
	f := newFixture(t, nil)
	variables := func(size int) string { return `{"A": "` + strings.Repeat("x", size) + `"}` }
	f.as(aliceKey, "POST /sandboxes", `{"templateID": "base", "envVars": `+variables(129<<10)+`}`).
		must(t, http.StatusBadRequest)
	b := f.create(aliceKey, "")
	assert.Contains(t, b.startCommand(`{"cmd": "sh", "envs": `+variables(129<<10)+`}`), `"invalid_argument"`)

	for _, size := range []int{500 << 10, 32 << 10, 4 << 10} { // until labels have taken all their room
		var err error
		for err == nil {
			err = b.tryIdle(strings.Repeat("x", size))
		}
		require.ErrorIs(t, err, sandbox.ErrLimit)
	}
	assert.Contains(t, b.startCommand(`{"cmd": "sh", "envs": `+variables(10<<10)+`}`), `"resource_exhausted"`)
	b.call("POST /contexts", `{"cwd": "`+strings.Repeat("/x", 2000)+`"}`).must(t, http.StatusTooManyRequests)
	b.call("POST /process.Process/List", "{}").must(t, http.StatusOK)
}
