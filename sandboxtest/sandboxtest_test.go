package sandboxtest_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/sandboxtest"
)

// This is the test that a user would write.
func TestUser(t *testing.T) {
	sb := sandboxtest.New(t, sandbox.Spec{Image: sandboxtest.Build(t, "./testdata/upper")})
	require.NoError(t, sb.Files().WriteFile(t.Context(), "/note", []byte("hello"), 0))
	result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"upper", "/note"}})
	require.NoError(t, err)
	assert.Contains(t, string(result.Stdout), "HELLO")
	t.Logf("ran on %s: %s", sb.Info().Provider, result.Stdout)
}

func TestTheTagPicksTheEngine(t *testing.T) {
	assert.Equal(t, "wasm", sandboxtest.Provider().Name())
	for engine, program := range map[string]string{"runc": "runc", "gvisor": "runsc"} {
		t.Run(engine, func(t *testing.T) {
			testenv.NeedRoot(t)
			binary := filepath.Join(t.TempDir(), "test")
			build := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", binary, "-tags", "sandbox_"+engine)
			output, err := build.CombinedOutput()
			require.NoError(t, err, "%s", output)
			goTool, err := exec.LookPath("go")
			require.NoError(t, err)
			run := func(programs ...string) (string, error) {
				path := t.TempDir()
				for _, program := range append(programs, goTool) {
					require.NoError(t, os.Symlink(program, filepath.Join(path, filepath.Base(program))))
				}
				cmd := exec.CommandContext(t.Context(), binary, "-test.v", "-test.run=^TestUser$")
				cmd.Env = append(os.Environ(), "PATH="+path)
				output, err := cmd.CombinedOutput()
				return string(output), err
			}

			log, err := run(testenv.Tool(t, program))
			require.NoError(t, err, log)
			assert.Contains(t, log, fmt.Sprintf("ran on %s: linux HELLO", engine))

			log, err = run()
			require.Error(t, err, "it must not fall back")
			assert.Contains(t, log, program+" is not installed")
		})
	}
}
