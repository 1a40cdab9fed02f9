//go:build sandbox_containers && linux

package containers

import (
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

// builtImage is what build makes. Its name is on the mock registry, so that a mistake pulls from nowhere else.
const builtImage = "registry.test/built:1"

// docker runs its subtests in one sandbox, since dockerd is slow to start.
func docker(t *testing.T, w *world) {
	spec := w.spec
	spec.Name = "docker"
	spec.Persistence = w.persistence
	g := w.create(t, spec)
	g.startDocker()
	g.run("docker pull -q " + webImage)
	g.run("docker network create stack")
	g.run("docker run -d --name web --network stack -p 8080:80 " + webImage + " httpd -f -h /www")
	build(g, "docker")

	t.Run("Egress", func(t *testing.T) { underThePolicy(g.in(t), w, "docker") })
	t.Run("Stack", func(t *testing.T) { stackWorks(g.in(t), 8081) })
	t.Run("ProcessLimit", func(t *testing.T) { processLimit(g.in(t), spec.Limits.Processes) })
	t.Run("MemoryLimit", func(t *testing.T) {
		const hoard = `BEGIN { s = "x"; for (n = 0; n < 20; n++) s = s s; for (n = 0; n < 2000; n++) kept[n] = s n }`
		code, output := g.in(t).try("docker run --rm " + webImage + " busybox awk '" + hoard + "'")
		assert.Equal(t, 137, code, output)
		assert.Equal(t, "web", g.in(t).run("docker ps --format {{.Names}}"), "the engine and other containers live on")
	})
	t.Run("SocketInAContainer", func(t *testing.T) {
		const binds = "-v /var/run/docker.sock:/socket -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro "
		const list = " /usr/bin/docker -H unix:///socket ps --format {{.Names}}"
		assert.Contains(t, g.in(t).run("docker run --rm "+binds+webImage+list), "web")
	})
	t.Run("Pauses", func(t *testing.T) {
		g := g.in(t)
		if w.persistence == sandbox.Memory {
			g = w.pauseAndResume(g, spec.Name, sandbox.Spec{})
			stackWorks(g, 8082)
		}
		g = w.pauseAndResume(g, spec.Name, sandbox.Spec{FilesOnly: true})
		g.startDocker()
		assert.Equal(t, "200 authorized=false", g.run("docker run --rm --pull never "+builtImage+" busybox cat /fetched"))
		g.run("docker start web")
		g.assertServes(8080)
	})
}

// build makes builtImage, with a step that uses HTTPS and deletes a file of its base.
func build(g guest, engine string) {
	g.run(`mkdir /context
		printf 'FROM ` + webImage + `\nRUN fetch https://api.test/ >/fetched && busybox rm -r /www\n' >/context/Dockerfile
		` + engine + ` build -q -t ` + builtImage + ` /context`)
	output := g.run(engine + " run --rm " + builtImage + " sh -c 'test ! -e /www && busybox cat /fetched'")
	assert.Equal(g.t, "200 authorized=false", output)
	assert.NotContains(g.t, g.run(engine+" image inspect "+builtImage), "sandbox-trust")
}

// underThePolicy checks what a container can reach, and that it uses a secret which it does not hold.
func underThePolicy(g guest, w *world, engine string) {
	run := engine + " run --rm -e TOKEN " + webImage
	output := g.run(run + ` sh -c 'echo $TOKEN; fetch https://api.test/ Authorization $TOKEN'`)
	assert.Contains(g.t, output, "200 authorized=true")
	assert.NotContains(g.t, output, token)

	output = g.run(run + ` sh -c 'fetch https://denied.test/; fetch https://unnamed.test/; true'`)
	assert.Contains(g.t, output, "egress to denied.test:443 denied")
	assert.Contains(g.t, output, "egress to unnamed.test:443 denied")
	assert.Zero(g.t, w.deniedCalls.Load())
}

// stackWorks checks the running container "web", and then publishes a new one on freePort.
func stackWorks(g guest, freePort int) {
	g.assertServes(8080)
	assert.Equal(g.t, "200 authorized=false", g.run("docker exec web fetch https://api.test/"))
	name := "web" + strconv.Itoa(freePort)
	g.run("docker run -d --network stack --name " + name + " -p " + strconv.Itoa(freePort) + ":80 " + webImage +
		" httpd -f -h /www")
	g.assertServes(freePort)
	assert.Equal(g.t, "200 hello", g.run("docker exec web fetch http://"+name+"/"))
	assert.Equal(g.t, "200 hello", g.run("docker exec "+name+" fetch http://web/"))
	g.run("docker rm -f " + name)
}

// processLimit has a container try to start more processes than the sandbox may have.
func processLimit(g guest, limit int) {
	script := "for n in $(busybox seq " + strconv.Itoa(limit+50) + "); do busybox sleep 600 & echo started; done"
	// The container's end kills them. A shell that cannot fork exits.
	code, output := g.try("docker run --rm " + webImage + " sh -c '" + script + "'")
	assert.NotZero(g.t, code)
	assert.Contains(g.t, output, "can't fork")
	started := strings.Count(output, "started")
	assert.Greater(g.t, started, limit/2)
	assert.Less(g.t, started, limit)
}

// testcontainers runs the test in testdata/testcontainers. The mock registry lacks the library's reaper.
func testcontainers(t *testing.T, w *world) {
	test := filepath.Join(t.TempDir(), "web.test")
	compile := exec.CommandContext(t.Context(), "go", "-C", "testdata/testcontainers", "test", "-c", "-o", test)
	output, err := compile.CombinedOutput()
	require.NoError(t, err, "%s", output)

	spec := w.spec
	spec.Env = map[string]string{"WEB_IMAGE": webImage, "TESTCONTAINERS_RYUK_DISABLED": "true"}
	g := w.create(t, spec)
	require.NoError(t, g.Files().CopyIn(t.Context(), test, "/web.test"))
	g.startDocker()
	assert.Contains(t, g.run("/web.test -test.v"), "--- PASS: TestAContainerServes")
}
