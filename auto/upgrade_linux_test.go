package auto_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/runc"
)

func TestMemoryResumesUnderALaterBuild(t *testing.T) {
	testenv.NeedRoot(t)
	t.Setenv("PATH", filepath.Dir(testenv.Tool(t, "criu"))+":"+os.Getenv("PATH"))
	dir := testenv.TempDir(t)
	agent := filepath.Join(dir, "sandbox-agent")
	require.NoError(t, gobuild.Build(t.Context(), "github.com/sandbox/sandbox/cmd/sandbox-agent", agent, false))
	upgrade := func(t *testing.T) { // to a program of another size, at the same path
		program, err := os.ReadFile(agent)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(agent+".new", append(program, make([]byte, 5000)...), 0o755))
		require.NoError(t, os.Rename(agent+".new", agent))
	}

	for _, engine := range []sandbox.Provider{
		runc.New(runc.Options{Agent: agent}), gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc"), Agent: agent}),
	} {
		t.Run(engine.Name(), func(t *testing.T) {
			ctx := t.Context()
			cfg := sandbox.Config{
				Providers: []sandbox.Provider{engine},
				StateDir:  testenv.TempDir(t),
				CacheDir:  testenv.TempDir(t),
			}
			m, err := sandbox.Open(ctx, cfg)
			require.NoError(t, err)
			defer func() { m.Close() }()
			sb, err := m.Create(ctx, sandbox.Spec{
				Isolation:   engine.Isolation(),
				Image:       "host",
				Persistence: sandbox.Memory,
				Name:        "old",
			})
			require.NoError(t, err)
			waiting, err := sb.Start(ctx, sandbox.Cmd{
				Args:      []string{"sh", "-c", "kept=42; read line; echo $kept"},
				OpenStdin: true,
			})
			require.NoError(t, err)

			for range 2 {
				upgrade(t)
				require.NoError(t, m.Close())
				if engine.Name() == "gvisor" { // as in a service with other settings
					require.NoError(t, unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
				}
				m, err = sandbox.Open(ctx, cfg)
				require.NoError(t, err)
				sb, err = m.Resume(ctx, "old", sandbox.Spec{})
				require.NoError(t, err)
			}
			process, err := sb.Attach(ctx, waiting.ID(), sandbox.AttachOptions{})
			require.NoError(t, err)
			require.NoError(t, process.CloseInput(ctx))
			result, err := process.Wait(ctx)
			require.NoError(t, err)
			assert.Equal(t, "42\n", string(result.Stdout))
		})
	}
}
