//go:build linux

package main

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// writeProject returns a directory that has these files, and a Dockerfile for an image with BusyBox.
func writeProject(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	busybox, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	files["busybox"] = string(busybox)
	files["Dockerfile"] = "FROM scratch\nCOPY busybox /bin/\nRUN [\"/bin/busybox\", \"--install\", \"/bin\"]\n"
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755))
	}
	return dir
}

const siteServices = `
services:
  site:
    build: .
    command: [sh, -c, 'echo $GREETING >>/data/starts; echo serving; exec httpd -f -h /www']
    volumes: ["./www:/www", "data:/data"]
    ports: ["80"]
    healthcheck: {test: wget -qO- localhost}
  client:
    build: .
    command: [sh, -c, 'wget -qO /page site; exec sleep 1000']
    depends_on: {site: {condition: service_healthy}}
    healthcheck: {test: test -s /page}
  broken: {build: ., command: [sh, -c, 'echo out of tea; exit 4'], profiles: [broken], healthcheck: {test: "false"}}
volumes: {data: {}}`

func TestUpAndDown(t *testing.T) {
	u := newUser(t)
	file := filepath.Join(writeProject(t, map[string]string{"compose.yaml": siteServices, "www/index.html": "page"}), "compose.yaml")
	up := []string{"up", "--provider=runc", "--name=shop", "-f", file, "-e", "GREETING=hello"}
	defer u.run("down", "shop", "-t=0")

	got := u.run(append(up, "--profile=broken")...)
	assert.Regexp(t, `member broken: .*exit status 4; its last output:\n.*out of tea`, got.stderr)
	assert.NotContains(t, u.succeed("ls"), "shop")

	got = u.run(append(up, "--persist=memory")...)
	require.Equal(t, "shop\n", got.stdout, got.stderr)
	response, err := http.Get("http://" + regexp.MustCompile(`port 80 of site is at (\S+)`).FindStringSubmatch(got.stderr)[1])
	require.NoError(t, err)
	defer response.Body.Close()
	page, _ := io.ReadAll(response.Body)
	assert.Equal(t, "page", string(page))
	assert.Equal(t, "page", u.succeed("exec", "shop-client", "cat", "/page"))
	assert.Equal(t, "serving", u.succeed("logs", "shop-site"))
	assert.Equal(t, "page", u.succeed("run", "--provider=gvisor", "--link=shop-site:site:80", "curl", "-s", "site"))
	assert.Contains(t, u.run(up...).stderr, "in use")

	u.succeed("down", "shop", "--keep")
	u.succeed(up...)
	assert.Equal(t, "hello", u.succeed("exec", "shop-site", "cat", "/data/starts"), "it has come back with its processes")
	assert.Equal(t, "page", u.succeed("exec", "shop-client", "wget", "-qO-", "site"))
	u.succeed("down", "shop", "-t=1")
	u.succeed(up...)
	assert.Equal(t, "hello\nhello", u.succeed("exec", "shop-site", "cat", "/data/starts"), "only its volume has stayed")
	u.succeed("down", "shop", "--volumes", "-t=1")
	assert.NotContains(t, u.succeed("ls"), "shop")
}

func TestADevContainerWithServices(t *testing.T) {
	u := newUser(t)
	dir := writeProject(t, map[string]string{
		"compose.yaml": siteServices, "www/index.html": "page",
		".devcontainer/extra.yaml":        "services: {client: {volumes: ['../..:/workspaces'], environment: {OWN: set}}}",
		".devcontainer/devcontainer.json": `{"dockerComposeFile": ["../compose.yaml", "extra.yaml"], "service": "client"}`,
	})
	assert.Equal(t, "page set page", u.succeed("run", "--provider=runc", "-f", filepath.Join(dir, ".devcontainer/devcontainer.json"),
		"sh", "-c", "echo $(wget -qO- site) $OWN $(cat www/index.html)"))
	assert.NotContains(t, u.succeed("ls"), "dev-")
}

func TestUpAndDownLeaveWhatIsNotTheirs(t *testing.T) {
	u := newUser(t)
	dir := writeProject(t, map[string]string{"app/db/rows": "sample", "app/bin/tool": "the host's", "app/main": "main", "compose.yaml": `
services:
  a-job: {build: ., command: "true"}
  web:
    build: .
    command: sleep 1000
    volumes: ["./app:/", "data:/db", "/bin"]
    depends_on: {a-job: {condition: service_completed_successfully}}
volumes: {data: {}}`})
	require.NoError(t, os.Symlink("../Dockerfile", filepath.Join(dir, "app/link")))
	up := []string{"up", "--provider=runc", "--name=shop", "-f", filepath.Join(dir, "compose.yaml")}
	defer u.run("down", "shop", "-t=0")
	u.succeed("run", "--provider=runc", "--name=other", "--label=sandbox.group=shop", "true")

	u.succeed(up...)
	assert.Equal(t, "main../Dockerfile", u.succeed("exec", "shop-web", "--", "sh", "-c",
		"cat /main /bin/tool /db/rows 2>/dev/null; readlink /link; echo real >/db/rows"))
	u.succeed("down", "shop", "-t=0")
	assert.Contains(t, u.succeed("ls"), "other")
	u.succeed(up...)
	assert.Equal(t, "real", u.succeed("exec", "shop-web", "cat", "/db/rows"))
	u.succeed("down", "shop", "--keep")
}
