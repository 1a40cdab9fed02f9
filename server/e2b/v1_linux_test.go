package e2b_test

import (
	"bytes"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/server/e2b"
)

// v1Request made the sandbox in testdata/v1, which must never be regenerated.
const v1Request = `{"templateID": "base", "timeout": 600, "metadata": {"owner": "a"},
	"envVars": {"MODE": "test"}, "memoryMB": 96,
	"autoPause": true, "autoResume": {"enabled": true}, "allow_internet_access": false,
	"volumeMounts": [{"name": "data", "path": "/data"}],
	"network": {"allowOut": ["a.open.test"], "denyOut": ["b.open.test"], "allowPublicTraffic": true,
	"maskRequestHost": "localhost:${PORT}"}}`

func TestAVersion1Directory(t *testing.T) {
	f := newFixture(t, nil)
	f.stop()
	f.opts.Dir = t.TempDir()
	require.NoError(t, os.CopyFS(f.opts.Dir, os.DirFS("testdata/v1")))
	b := box{f, "dummy", "sandbox_token_dummy_access", "sandbox_token_dummy_traffic"}
	m, err := f.manager.In("a")
	require.NoError(t, err)
	spec := f.opts.Templates["base"].Spec
	spec.Name, spec.Persistence, spec.Limits.Memory = b.ID, sandbox.Memory, 96<<20
	sb, err := m.Create(t.Context(), spec) // the manager's part of it, which has fixtures of its own
	require.NoError(t, err)
	require.NoError(t, sb.Pause(t.Context()))
	f.start()

	assert.JSONEq(t, `{"sandboxID": "dummy", "templateID": "base", "clientID": "local", "envdVersion": "0.6.4",
		"alias": "base", "domain": "guests.test",
		"cpuCount": 2, "memoryMB": 96, "state": "paused", "startedAt": "2026-12-25T18:37:43.589801029Z",
		"endAt": "2026-12-25T18:47:43.589801029Z",
		"diskSizeMB": 10240, "metadata": {"owner": "a"}, "volumeMounts": [{"name": "data", "path": "/data"}],
		"allowInternetAccess": false,
		"network": {"allowOut": ["a.open.test"], "denyOut": ["b.open.test"], "allowInternetAccess": false,
		"allowPublicTraffic": true,
		"maskRequestHost": "localhost:${PORT}"}, "lifecycle": {"autoResume": true, "onTimeout": "pause"},
		"pausedRetentionSeconds": null,
		"expiresAt": null}`,
		f.as(aliceKey, "GET /sandboxes/dummy", "").text)
	assert.JSONEq(t, `[{"snapshotID": "first:default", "names": ["first:default"]}]`,
		f.as(aliceKey, "GET /snapshots?sandboxID=dummy", "").text)
	assert.JSONEq(t, `[{"volumeID": "data", "name": "data", "token": "none"}]`, f.as(aliceKey, "GET /volumes", "").text)
	retried := f.ask("POST /sandboxes", v1Request, "X-Api-Key", aliceKey, "Idempotency-Key", "once").
		must(t, http.StatusCreated)
	assert.Contains(t, retried.text, `"envdAccessToken":"`+b.Access+`","trafficAccessToken":"`+b.Traffic+`"`)
	b.call("GET /files?path=/bin/sh", "").must(t, http.StatusOK) // which resumes it

	b.startIdle(`e2b {"v":1,"tag":"old","envs":{"A":"b"},"cwd":"/bin"}`)
	b.startIdle(`e2b {"v":2,"tag":"later","envs":["A=b"]}`)
	listed := b.call("POST /process.Process/List", "{}").text
	assert.Contains(t, listed, `"envs":{"A":"b"},"cwd":"/bin"}`)
	assert.Contains(t, listed, `"tag":"later"`)
	b.call("POST /process.Process/SendSignal", `{"process": {"tag": "old"}, "signal": 9}`).must(t, http.StatusOK)
	refused := b.call("POST /process.Process/SendSignal", `{"process": {"tag": "later"}, "signal": 9}`).
		must(t, http.StatusNotImplemented)
	assert.Contains(t, refused.text, "has version 2, and this release reads up to 1; upgrade")
}

func TestALaterRecordIsLeftAlone(t *testing.T) {
	var logged bytes.Buffer
	f := newFixture(t, func(o *e2b.Options) { o.Logger = slog.New(slog.NewTextHandler(&logged, nil)) })
	f.stop()
	const later, complaint = `{"version": 2, "record": []}`, "has version 2, and this release reads up to 1; upgrade"
	paths := []string{
		filepath.Join(f.opts.Dir, "in-a/sandboxes/of-x.json"), filepath.Join(f.opts.Dir, "in-a/volumes/of-x.json"),
	}
	for _, path := range paths {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(later), 0o600))
	}
	f.start()
	assert.Contains(t, logged.String(), complaint)
	assert.Contains(t, f.as(aliceKey, "POST /volumes", `{"name": "x"}`).must(t, http.StatusNotImplemented).text, complaint)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, later, string(text))
	}
}
