package e2b_test

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/server/e2b"
)

// running returns the first tenant's sandbox that a box is.
func (b box) running() sandbox.Sandbox {
	m, err := b.manager.In("a")
	require.NoError(b, err)
	for _, sb := range m.Find(nil) {
		if sb.Info().Name == b.ID {
			return sb
		}
	}
	b.Fatal("it is not running")
	return nil
}

// shell runs a script behind the server's back, and returns its output.
func (b box) shell(script string) string {
	b.Helper()
	result, err := b.running().Exec(b.Context(), sandbox.Cmd{Args: []string{"sh", "-c", script}})
	require.NoError(b, err)
	require.Zero(b, result.ExitCode, "%s", result.Stderr)
	return string(result.Stdout)
}

type description struct {
	State    string
	Metadata map[string]string
}

func (b box) describe() (d description) {
	b.Helper()
	text := b.as(aliceKey, "GET /sandboxes/"+b.ID, "").must(b, http.StatusOK).text
	require.NoError(b, json.Unmarshal([]byte(text), &d))
	return d
}

func (b box) control(action, body string) answer {
	b.Helper()
	return b.as(aliceKey, "POST /sandboxes/"+b.ID+"/"+action, body)
}

func (b box) write(path, text string) answer {
	b.Helper()
	return b.call("POST /files?path="+path, text, "Content-Type", "application/octet-stream")
}

func (b box) read(path string) string {
	b.Helper()
	return b.call("GET /files?path="+path, "").must(b, http.StatusOK).text
}

func (b box) killEngine() {
	sb := b.running()
	for _, pid := range testenv.ProcessesOf(sb.Info().ID) {
		testenv.Kill(pid)
	}
	<-sb.Done()
}

func TestASandboxWhoseEngineDiedComesBackWithItsFiles(t *testing.T) {
	f := newFixture(t, nil)
	f.as(aliceKey, "POST /volumes", `{"name": "data"}`).must(t, http.StatusCreated)
	b := f.create(aliceKey, `, "volumeMounts": [{"name": "data", "path": "/data"}]`)
	b.write("/kept", "old").must(t, http.StatusOK)
	b.control("pause", "").must(t, http.StatusNoContent)
	b.control("connect", "").must(t, http.StatusCreated)
	b.write("/kept", "new").must(t, http.StatusOK)
	b.write("/data/kept", "in a volume").must(t, http.StatusOK)

	b.killEngine()
	dead := b.describe()
	assert.Equal(t, "paused", dead.State)
	assert.NotContains(t, dead.Metadata["sandbox.losses"], "went back")
	b.control("connect", "").must(t, http.StatusCreated)
	assert.Equal(t, []string{"new", "in a volume"}, []string{b.read("/kept"), b.read("/data/kept")})
}

// spoilSalvage deletes what the engine has on the host's disk.
func spoilSalvage(t *testing.T, stateDir, id string) {
	work, err := filepath.Glob(filepath.Join(stateDir, "sandboxes", id, "work", "*"))
	require.NoError(t, err)
	require.NotEmpty(t, work)
	for _, path := range work {
		_ = os.RemoveAll(path) // a cgroup's record or a socket may be in use
	}
}

func TestASandboxThatWentBackToAnOlderSaveSaysSo(t *testing.T) {
	f := newFixture(t, nil)
	stateDir := filepath.Dir(f.opts.Dir)
	b := f.create(aliceKey, `, "metadata": {"own": "kept"}`)
	b.write("/kept", "old").must(t, http.StatusOK)
	b.control("pause", `{"memory": false}`).must(t, http.StatusNoContent)
	b.control("connect", "").must(t, http.StatusCreated)
	b.write("/kept", "new").must(t, http.StatusOK)
	spoilSalvage(t, stateDir, b.running().Info().ID)
	b.killEngine()

	told := b.describe().Metadata
	assert.Contains(t, told["sandbox.losses"], "went back to its save of")
	assert.NotContains(t, told["sandbox.losses"], stateDir)
	assert.Equal(t, "kept", told["own"])
	b.control("connect", "").must(t, http.StatusCreated)
	assert.Equal(t, "old", b.read("/kept"))
	f.stop()
	f.start()
	assert.Equal(t, told, b.describe().Metadata)
}

func TestALossNamesNoPathOfTheHost(t *testing.T) {
	assert.Equal(t, `left out "/a \"b\"/c": open (a path): input/output error`,
		e2b.WithoutHostPaths(`left out "/a \"b\"/c": open /srv/state/x.img: input/output error`))
}

func TestATenantPastItsDiskStartsNothingAndLosesNothing(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Disk = 24 << 20 })
	b := f.create(aliceKey, "")
	b.shell("head -c 30000000 /dev/urandom > /large")
	sum := b.shell("sha256sum /large")
	b.call("GET /health", "").must(t, http.StatusNoContent) // after a request, the server measures it again

	const create = `{"templateID": "base"}`
	assert.Contains(t, f.as(aliceKey, "POST /sandboxes", create).must(t, http.StatusInsufficientStorage).text, "24 MiB")
	f.as(aliceKey, "POST /volumes", `{"name": "data"}`).must(t, http.StatusInsufficientStorage)
	b.control("fork", "").must(t, http.StatusInsufficientStorage)
	b.control("snapshots", "{}").must(t, http.StatusInsufficientStorage)
	b.write("/more", "text").must(t, http.StatusInsufficientStorage)
	f.as(bobKey, "POST /volumes", `{"name": "data"}`).must(t, http.StatusCreated)

	b.control("pause", `{"memory": false}`).must(t, http.StatusNoContent)
	f.as(aliceKey, "POST /sandboxes", create).must(t, http.StatusInsufficientStorage)
	b.control("connect", "").must(t, http.StatusCreated)
	assert.Equal(t, sum, b.shell("sha256sum /large"))
	f.as(aliceKey, "DELETE /sandboxes/"+b.ID, "").must(t, http.StatusNoContent)
	f.as(aliceKey, "POST /sandboxes", create).must(t, http.StatusCreated)
}

func TestASandboxThatGrowsFarPastItsTenantsDiskIsPaused(t *testing.T) {
	e2b.SampleOften(t)
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Disk = 4 << 20 })
	b, idle := f.create(aliceKey, ""), f.create(aliceKey, "")
	b.write("/kept", "text").must(t, http.StatusOK)
	_, _ = b.running().Exec(t.Context(), sandbox.Cmd{Args: []string{"sh", "-c", "head -c 12000000 /dev/urandom > /large"}})
	require.Eventually(t, func() bool { return b.describe().State == "paused" }, time.Minute, 50*time.Millisecond)
	assert.Equal(t, "running", idle.describe().State)
	b.control("connect", "").must(t, http.StatusInsufficientStorage)

	f.stop()
	f.opts.Limits.Disk = 0
	f.start()
	b.control("connect", "").must(t, http.StatusCreated)
	assert.Equal(t, "text", b.read("/kept"))
}
