package main

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestQuickstart(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "go", "run", "./examples/quickstart")
	cmd.Dir, cmd.Env = "../..", append(os.Environ(), "SANDBOX_STATE_DIR="+t.TempDir())
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Regexp(t,
		`^read /note.txt: hello, guest\nrefused: open .*secret.txt: No such file or directory\nexit 0 on wasm\n$`,
		string(output))
}
