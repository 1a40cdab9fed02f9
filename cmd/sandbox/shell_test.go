//go:build linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (u *user) bash(args ...string) string {
	cmd := exec.CommandContext(u.Context(), "bash", args...)
	cmd.Env, cmd.Stderr = u.env, u.Output()
	output, err := cmd.Output()
	require.NoError(u, err)
	return strings.TrimSpace(string(output))
}

func (u *user) offered(line string) string { return u.bash("testdata/complete.bash", "sandbox "+line) }

func TestVersionHelpAndCompletionMakeNoState(t *testing.T) {
	home := t.TempDir()
	u := &user{T: t, env: []string{"HOME=" + home, "PATH=" + bin + ":" + os.Getenv("PATH")}}
	assert.Regexp(t, `^sandbox version \S+$`, u.bash("-c", "sandbox --version"))
	assert.Regexp(t, `--pull +ask the registry`, u.bash("-c", "sandbox run --help"))
	for shell, registration := range map[string]string{
		"zsh": "#compdef sandbox", "fish": "complete -c sandbox",
		"powershell": "Register-ArgumentCompleter -CommandName 'sandbox'",
	} {
		assert.Contains(t, u.bash("-c", "sandbox completion "+shell), registration)
	}
	for line, want := range map[string]string{
		"sn": "snapshot", "audit ve": "verify", "run --isol": "--isolation", "run --persist ": "directory filesystem memory",
		"mcp --provider gv": "gvisor", "serve --isolation wasm,m": "wasm,microvm", "rm ": "", "snapshot pin ": "",
	} {
		assert.Equal(t, want, u.offered(line), line)
	}
	made, err := os.ReadDir(home)
	require.NoError(t, err)
	assert.Empty(t, made)
}

func TestWhatIsSavedIsCompleted(t *testing.T) {
	u := newUser(t)
	u.succeed("run", "--provider=runc", "--name=My.box", "--volume=data:/data", "true")
	id := strings.TrimSpace(u.succeed("snapshot", "save", t.TempDir()))
	logs, err := filepath.Glob(filepath.Join(u.stateDir, "audit/*/*.jsonl"))
	require.NoError(t, err)
	for line, want := range map[string]string{
		"rm ": "My.box", "rm other ": "My.box", "run --name M": "My.box", "snapshot create ": "My.box",
		"snapshot create My.box ": "",
		"rm --volumes ":           "data", "run --volume ": "data:", "audit head ": "My.box " + fileStem(nil, logs[0]),
		"snapshot diff old " + id[:8]: id, "run --from " + id[:8]: id, "run --mount " + id[:8]: id + ":",
	} {
		assert.Equal(t, want, u.offered(line), line)
	}
}
