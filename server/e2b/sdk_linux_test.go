package e2b_test

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// configuration is as an editor on Windows would save it.
const configuration = "\ufeff" + `listen: 127.0.0.1:0
templates:
  base:
    image: dir:%[1]s
    isolation: User-Kernel
    user: user
    dir: /home/user
    allowNewPrivileges: true
    limits: {memory: 512M}
    pool: {min: 1}
    egress:
      allow: [open.test]
      routes: [{host: "*.test:80", address: "%[3]s"}]
  code-interpreter-v1: {image: "dir:%[2]s", provider: gvisor, user: user, dir: /home/user}
  layered: {image: "%[4]s", provider: gvisor}
ceiling: {allow: [asked.test]}
budget: {overcommit: unlimited}
`

// A program is `sandbox serve`, as its operator runs it.
type program struct {
	*testing.T
	bin, stateDir, config string
	cmd                   *exec.Cmd
	// clientEnv leads the SDKs to it.
	clientEnv []string
}

func newProgram(t *testing.T) *program {
	testenv.NeedRoot(t)
	p := &program{T: t, bin: t.TempDir(), stateDir: testenv.TempDir(t), config: filepath.Join(t.TempDir(), "serve.yaml")}
	for _, name := range []string{"sandbox", "sandbox-agent"} {
		require.NoError(t, gobuild.Build(t.Context(), "../../cmd/"+name, filepath.Join(p.bin, name), false))
	}
	mock := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(mock.Close)
	text := fmt.Sprintf(configuration, testenv.Image(t, "base"), testenv.Image(t, "interpreter"), mock.Listener.Addr(),
		exampletest.Image(t, imagetest.File("bin/bash", 0o755, "#!/bin/sh\nexec sh \"$@\"")))
	require.NoError(t, os.WriteFile(p.config, []byte(strings.ReplaceAll(text, "\n", "\r\n")), 0o600))
	return p
}

func (p *program) start() {
	p.cmd = exec.CommandContext(p.Context(), filepath.Join(p.bin, "sandbox"), "serve", "-f", p.config)
	p.cmd.Env = []string{"SANDBOX_STATE_DIR=" + p.stateDir,
		"PATH=" + filepath.Dir(testenv.Tool(p, "runsc")) + ":" + os.Getenv("PATH")}
	p.cmd.Stderr = p.Output()
	output, err := p.cmd.StdoutPipe()
	require.NoError(p, err)
	require.NoError(p, p.cmd.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(p, err)
	key, err := os.ReadFile(filepath.Join(p.stateDir, "api-key"))
	require.NoError(p, err)
	p.clientEnv = strings.Fields(line + " E2B_API_KEY=" + string(key))[1:]
}

// stop interrupts the server, which pauses its sandboxes.
func (p *program) stop() {
	require.NoError(p, p.cmd.Process.Signal(syscall.SIGINT))
	require.NoError(p, p.cmd.Wait())
	assert.Empty(p, testenv.Leftovers(p, p.stateDir))
}

func (p *program) runClient(wanted string, args ...string) {
	ctx, cancel := context.WithTimeout(p.Context(), 5*time.Minute)
	defer cancel()
	client := exec.CommandContext(ctx, args[0], args[1:]...)
	client.Env = append([]string{"NODE_PATH=" + testenv.SDK(p, "node_modules")}, p.clientEnv...)
	output, err := client.CombinedOutput()
	assert.NoError(p, err, "%s", output)
	assert.Contains(p, string(output), wanted)
	assert.NotRegexp(p, `(?m)^\s*not ok |# SKIP`, string(output))
}

func TestTheOfficialSDKs(t *testing.T) {
	p, python := newProgram(t), testenv.SDK(t, "python/bin/python")
	p.start()
	var clients sync.WaitGroup
	clients.Go(func() {
		p.runClient("\nok 6 - ", testenv.Tool(t, "node"), "--test-reporter=tap", "testdata/suite.cjs")
	})
	clients.Go(func() { p.runClient("Ran 8 tests", python, "-B", "testdata/suite.py", "Suite", "Analysis.test_before") })
	clients.Wait()
	p.stop()

	p.start()
	p.runClient("Ran 2 tests", python, "-B", "testdata/suite.py", "Analysis.test_after", "Restarts.test_begin")
	for _, ending := range []os.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		require.NoError(t, p.cmd.Process.Signal(ending))
		assert.Equal(t, ending == syscall.SIGTERM, p.cmd.Wait() == nil)
		p.start()
		p.runClient("Ran 1 test", python, "-B", "testdata/suite.py", "Restarts.test_go_on")
	}
	p.stop()

	p.start()
	p.runClient("Ran 2 tests", python, "-B", "testdata/suite.py", "Restarts.test_wake", "Restarts.test_end")
	p.stop()
	for _, kept := range []string{"namespaces/*/manifests/*", "e2b/*/*/*"} {
		left, _ := filepath.Glob(filepath.Join(p.stateDir, kept))
		assert.Empty(t, left, "all was killed or deleted")
	}
}
