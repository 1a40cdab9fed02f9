package e2b_test

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/server/e2b"
)

func TestWhatTheOperatorTakesAwayIsGoneAfterAPause(t *testing.T) {
	shown := t.TempDir()
	require.NoError(t, errors.Join(os.Chmod(shown, 0o755),
		os.WriteFile(filepath.Join(shown, "file"), []byte("the host's"), 0o644)))
	var plain e2b.Template
	f := newFixture(t, func(o *e2b.Options) {
		plain, o.Ceiling = o.Templates["base"], e2b.Ceiling{Memory: 256 << 20, Allow: []string{"extra.test"}}
		wide := plain
		wide.Spec.Binds, wide.Spec.AllowNewPrivileges = []sandbox.Bind{{Host: shown, Guest: "/shown"}}, true
		wide.Spec.Env, wide.Spec.Limits.Disk = map[string]string{"GRANTED": "yes"}, sandbox.DefaultLimits().Disk*2
		wide.Spec.Limits.Processes = sandbox.DefaultLimits().Processes * 2
		o.Templates["base"], o.PublicPorts = wide, true
	})
	b := f.create(aliceKey,
		`, "memoryMB": 256, "envVars": {"OWN": "kept"}, "network": {"allowOut": ["extra.test", "a.open.test"]}`)
	b.call("GET /files?path=/shown/file", "").must(t, http.StatusOK)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/snapshots", `{"name": "wide", "memory": false}`).must(t, http.StatusCreated)
	f.stop()
	f.opts.Templates["base"], f.opts.Ceiling, f.opts.PublicPorts = plain, e2b.Ceiling{}, false
	f.start()

	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/connect", "").must(t, http.StatusConflict)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/connect", `{"memory": false}`).must(t, http.StatusCreated)
	b.call("GET /files?path=/shown/file", "").must(t, http.StatusNotFound)
	limits := sandbox.DefaultLimits()
	limits.Memory = 128 << 20
	assert.Equal(t, limits, f.only("a").Info().Limits)
	assert.Equal(t, "kept\n", b.shell(`echo $GRANTED$OWN`))
	assert.Regexp(t, `NoNewPrivs:\s+1`, b.shell("cat /proc/self/status"))
	assert.Contains(t, f.as(aliceKey, "GET /sandboxes/"+b.ID, "").text, `"allowPublicTraffic":false`)
	assert.Contains(t, f.as(aliceKey, "GET /sandboxes/"+b.ID, "").text, `"allowOut":["a.open.test"]`)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/fork", "").must(t, http.StatusCreated)
	assert.Contains(t, f.as(aliceKey, "POST /sandboxes", `{"templateID": "wide"}`).text, `"memoryMB":128`)
}

func TestSavedMemoryDoesNotKeepAPrivilege(t *testing.T) {
	var plain e2b.Template
	f := newFixture(t, func(o *e2b.Options) {
		plain = o.Templates["base"]
		wide := plain
		wide.Spec.AllowNewPrivileges = true
		o.Templates["base"] = wide
	})
	b := f.create(aliceKey, `, "autoPause": true, "autoResume": {"enabled": true}`)
	f.stop()
	f.opts.Templates["base"] = plain
	f.start()
	assert.Contains(t, f.as(aliceKey, "POST /sandboxes/"+b.ID+"/connect", "").must(t, http.StatusConflict).text,
		"privileges")
	b.call("GET /files?path=/etc/passwd", "").must(t, http.StatusConflict)
	assert.Equal(t, "paused", b.describe().State)
}

func TestOnlyTheOperatorLearnsOfTheHost(t *testing.T) {
	shown := t.TempDir()
	var logged bytes.Buffer
	f := newFixture(t, func(o *e2b.Options) {
		bound := o.Templates["base"]
		bound.Spec.Binds = []sandbox.Bind{{Host: shown, Guest: "/shown"}}
		o.Templates["bound"], o.Logger = bound, slog.New(slog.NewTextHandler(&logged, nil))
	})
	require.NoError(t, os.Remove(shown))
	assert.NotContains(t, f.as(aliceKey, "POST /sandboxes", `{"templateID": "bound"}`).
		must(t, http.StatusInternalServerError).text, shown)

	spoilt, whole := f.create(aliceKey, ""), f.create(aliceKey, "")
	f.stop()
	assert.Contains(t, logged.String(), shown)
	records, err := filepath.Glob(filepath.Join(f.opts.Dir, "*", "sandboxes", "*"+spoilt.ID+"*"))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(records[0], []byte("{"), 0o600))
	delete(f.opts.Templates, "bound")
	f.start()
	assert.Contains(t, logged.String(), records[0])
	f.as(aliceKey, "GET /sandboxes/"+whole.ID, "").must(t, http.StatusOK)
}

func TestAPausedSandboxKeepsItsVolumeAndAKilledOneNoDisk(t *testing.T) {
	e2b.ShortenTimeouts(t)
	f := newFixture(t, nil)
	f.as(aliceKey, "POST /volumes", `{"name": "data"}`).must(t, http.StatusCreated)
	const mount = `, "volumeMounts": [{"name": "data", "path": "/data"}]`
	b := f.create(aliceKey, mount)
	f.as(aliceKey, "POST /sandboxes/"+b.ID+"/pause", "").must(t, http.StatusNoContent)
	f.as(aliceKey, "POST /sandboxes", `{"templateID": "base"`+mount+`}`).must(t, http.StatusConflict)

	stored := func() (total int64) {
		_ = filepath.Walk(filepath.Join(filepath.Dir(f.opts.Dir), "namespaces"),
			func(_ string, info fs.FileInfo, err error) error {
				if err == nil && !info.IsDir() {
					total += info.Size()
				}
				return nil
			})
		return total
	}
	before := stored()
	f.as(aliceKey, "DELETE /sandboxes/"+b.ID, "").must(t, http.StatusNoContent)
	assert.Eventually(t, func() bool { return stored() < before/10 }, time.Minute, 50*time.Millisecond)
}
