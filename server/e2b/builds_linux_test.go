package e2b_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/server/e2b"
)

// A requested is a build, as its client knows it.
type requested struct {
	*fixture
	TemplateID, BuildID, Status string
	Reason                      struct{ Message, Step string }
	Logs                        []string
}

func (f *fixture) requestBuild(name string) *requested {
	f.Helper()
	r := &requested{fixture: f}
	got := f.as(aliceKey, "POST /v3/templates", fmt.Sprintf(`{"name": %q}`, name)).must(f, http.StatusAccepted)
	require.NoError(f, json.Unmarshal([]byte(got.text), r))
	return r
}

func (r *requested) path() string { return "/templates/" + r.TemplateID + "/builds/" + r.BuildID }

func (r *requested) poll() {
	got := r.as(aliceKey, "GET "+r.path()+"/status", "").must(r, http.StatusOK)
	require.NoError(r, json.Unmarshal([]byte(got.text), r))
}

// finish starts the build, and waits for its end.
func (r *requested) finish(body string) *requested {
	r.Helper()
	r.as(aliceKey, "POST /v2"+r.path(), body).must(r, http.StatusAccepted)
	for r.poll(); r.Status == "building"; r.poll() {
		time.Sleep(20 * time.Millisecond)
	}
	return r
}

const someHash = "00112233445566778899aabbccddeeff"

func (r *requested) uploadRoute() string {
	var offer struct{ URL string }
	got := r.as(aliceKey, "GET /templates/"+r.TemplateID+"/files/"+someHash, "").must(r, http.StatusCreated)
	require.NoError(r, json.Unmarshal([]byte(got.text), &offer))
	return "PUT " + strings.TrimPrefix(offer.URL, r.web.URL)
}

func (f *fixture) createFrom(template string) box {
	f.Helper()
	return f.create(aliceKey, fmt.Sprintf(`, "templateID": %q`, template))
}

func TestATemplateIsBuiltAndStartsFromMemory(t *testing.T) {
	f := newFixture(t, nil)
	r := f.requestBuild("app:v1")
	files := imagetest.Tar(t, imagetest.File("src/a", 0o644, "copied"), imagetest.Symlink("src/out", "/etc/shadow"))
	f.ask(r.uploadRoute(), string(files)).must(t, http.StatusOK)
	r.finish(`{"fromImage": "e2bdev/base", "startCmd": "echo $RANDOM$RANDOM >/tmp/drawn; sleep 600",
		"readyCmd": "[ -s /tmp/drawn ]", "steps": [
		{"type": "COPY", "args": ["src/*", "app", "", ""], "filesHash": "` + someHash + `"},
		{"type": "ENV", "args": ["PATH", "/own:$PATH", "TEXT", "a\"\nRUN false \\"]},
		{"type": "USER", "args": ["new"]},
		{"type": "RUN", "args": ["echo said; echo $(whoami) ${PATH%%:*} \"$TEXT\" $(stat -c %U app/a) >/tmp/seen"]}]}`)
	require.Equal(t, "ready", r.Status, r.Reason)
	assert.Contains(t, r.Logs, "said")

	f.stop()
	f.start()
	first, second := f.createFrom("app:v1"), f.createFrom(r.TemplateID+":"+r.BuildID)
	assert.Equal(t, "copied", first.read("app/a"))
	assert.Equal(t, "new /own a\"\nRUN false \\ user\n", first.read("/tmp/seen"))
	assert.Equal(t, first.read("/tmp/drawn"), second.read("/tmp/drawn"), "the start command ran once")

	f.as(aliceKey, "POST /sandboxes", `{"templateID": "app"}`).must(t, http.StatusNotFound)
	f.as(aliceKey, "POST /templates/tags", `{"target": "app:v1", "tags": ["default"]}`).must(t, http.StatusCreated)
	child := f.requestBuild("child").finish(`{"fromTemplate": "app", "steps": [{"type": "RUN", "args": ["whoami"]}]}`)
	assert.Contains(t, child.Logs, "new", child.Reason)

	f.as(aliceKey, "POST /sandboxes/"+first.ID+"/snapshots", `{"name": "app"}`).must(t, http.StatusBadRequest)
	f.as(aliceKey, "POST /sandboxes/"+first.ID+"/snapshots", `{"name": "kept"}`).must(t, http.StatusCreated)
	f.as(aliceKey, "POST /sandboxes/"+second.ID+"/pause", "").must(t, http.StatusNoContent)
	for _, name := range []string{"app", "child"} {
		f.as(aliceKey, "DELETE /templates/"+name, "").must(t, http.StatusNoContent)
	}
	assert.JSONEq(t, "[]", f.as(aliceKey, "GET /templates", "").text)
	tenant, err := f.manager.In("a")
	require.NoError(t, err)
	_, err = build.Prune(t.Context(), tenant)
	require.NoError(t, err)
	f.as(aliceKey, "POST /sandboxes/"+second.ID+"/connect", "").must(t, http.StatusCreated)
	assert.Equal(t, "copiedcopied", second.read("app/a")+f.createFrom("kept").read("app/a"), "they keep their image")
}

func TestABuildIsHeldToTheCeilingAndItsTenant(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) {
		o.Ceiling.Images = []string{"team:*", "built:*", "dir:*"}
		o.Limits.Templates, o.Limits.Upload = 1, 1<<20
	})
	for image, want := range map[string]string{
		"other": "does not allow", "team:5000/evil": "does not allow", "built:e2b/uploads/1": "does not allow",
		"dir:.": "no image of a registry", "host": "no image of a registry", "a\nRUN true": "no image of a registry",
	} {
		r := f.requestBuild("app").finish(fmt.Sprintf(`{"fromImage": %q}`, image))
		assert.Equal(t, "base", r.Reason.Step)
		assert.Contains(t, r.Reason.Message, want)
	}
	r := f.requestBuild("app").finish(`{"fromTemplate": "base", "steps": [{"type": "WORKDIR", "args": ["/"]},
		{"type": "RUN", "args": ["wget http://closed.test/"]}]}`)
	assert.Equal(t, "2", r.Reason.Step)
	assert.Contains(t, r.Reason.Message, "closed.test:80")
	f.as(aliceKey, "GET /templates/aliases/app", "").must(t, http.StatusNotFound)
	f.as(aliceKey, "GET /templates/aliases/base", "").must(t, http.StatusOK)

	f.as(aliceKey, "POST /v2"+r.path(), `{"fromTemplate": "base"}`).must(t, http.StatusConflict)
	f.as(aliceKey, "POST /v3/templates", `{"name": "second"}`).must(t, http.StatusTooManyRequests)
	f.as(aliceKey, "POST /v3/templates", `{"name": "base"}`).must(t, http.StatusConflict)
	f.as(aliceKey, "POST /v3/templates", `{"name": "app", "memoryMB": 4096}`).must(t, http.StatusForbidden)
	for _, route := range []string{"GET " + r.path() + "/status", "GET /templates/app/files/" + someHash, "DELETE /templates/app"} {
		f.as(bobKey, route, "").must(t, http.StatusNotFound)
	}
	upload := r.uploadRoute()
	f.ask(strings.Replace(upload, "/a/", "/b/", 1), "").must(t, http.StatusUnauthorized)
	f.ask(strings.Replace(upload, "expires=", "expires=9", 1), "").must(t, http.StatusUnauthorized)
	f.ask(upload, "no archive").must(t, http.StatusBadRequest)
	large := imagetest.Tar(t, imagetest.File("large", 0o644, strings.Repeat(" ", 1<<20)))
	f.ask(upload, string(large)).must(t, http.StatusRequestEntityTooLarge)
}

func TestABuildCountsAgainstTheDisk(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Disk = 24 << 20 })
	r := f.requestBuild("app").finish(`{"fromTemplate": "base", "steps": [
		{"type": "RUN", "args": ["yes | head -c 30000000 >large"]}, {"type": "RUN", "args": ["echo went on"]}]}`)
	assert.Contains(t, r.Reason.Message, "on disk")
	assert.NotContains(t, r.Logs, "went on")
	require.Eventually(t, func() bool {
		return f.as(aliceKey, "POST /v3/templates", `{"name": "app"}`).status == http.StatusAccepted
	}, time.Minute, 50*time.Millisecond, "the cached steps are freed when the room is needed")
}

func TestADeletedTemplateEndsItsBuild(t *testing.T) {
	f := newFixture(t, nil)
	r := f.requestBuild("app")
	f.as(aliceKey, "POST /v2"+r.path(), `{"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["echo began; sleep 600"]}]}`).
		must(t, http.StatusAccepted)
	for ; !slices.Contains(r.Logs, "began"); r.poll() {
		time.Sleep(20 * time.Millisecond)
	}
	f.as(aliceKey, "DELETE /templates/app", "").must(t, http.StatusNoContent)
	assert.Equal(t, "ready", f.requestBuild(r.TemplateID).finish(`{"fromTemplate": "base"}`).Status)
	tenant, err := f.manager.In("a")
	require.NoError(t, err)
	assert.Eventually(t, func() bool { return len(tenant.Find(nil)) == 0 }, time.Minute, 20*time.Millisecond)
}

func TestAStoppedServerFailsItsBuilds(t *testing.T) {
	f := newFixture(t, nil)
	r := f.requestBuild("app")
	f.as(aliceKey, "POST /v2"+r.path(), `{"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["sleep 600"]}]}`).
		must(t, http.StatusAccepted)
	f.stop()
	f.start()
	r.poll()
	assert.Equal(t, "error: the server was stopped during the build", r.Status+": "+r.Reason.Message)
}

func TestAnOperatorsBuiltImageServesEveryTenant(t *testing.T) {
	f := newFixture(t, nil)
	f.stop()
	base := f.opts.Templates["base"]
	_, err := build.Tag(t.Context(), f.manager, base.Spec.Image, "operators")
	require.NoError(t, err)
	base.Spec.Image, base.Spec.Persistence = "built:operators", sandbox.Filesystem
	f.opts.Templates["base"] = base
	f.start()
	f.create(bobKey, "")

	r := f.requestBuild("app").finish(`{"fromTemplate": "base", "startCmd": "echo started >/tmp/file", "readyCmd": "[ -s /tmp/file ]"}`)
	require.Equal(t, "ready", r.Status, r.Reason)
	assert.Equal(t, "started\n", f.createFrom("app").read("/tmp/file"), "without memory, each sandbox runs the command")
	r = f.requestBuild("app").finish(`{"fromTemplate": "base", "startCmd": "exit 3", "readyCmd": "false"}`)
	assert.Equal(t, "finalize: the start command exited with status 3", r.Reason.Step+": "+r.Reason.Message)
}
