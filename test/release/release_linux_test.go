//go:build sandbox_release

package release

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

const (
	firstProgramOutput = "0 42"
	ordinaryUser       = 61234
)

func TestANewcomer(t *testing.T) {
	testenv.NeedRoot(t)
	runsc := testenv.Tool(t, "runsc")
	p, program := publish(t), firstProgram(t, "host")
	// Root's home may be out of an ordinary user's reach.
	bin := shell{T: t, dir: testenv.TempDir(t)}
	require.NoError(t, os.Chmod(bin.dir, 0o755))
	bin.run("cp", "-RL", runsc, filepath.Join(filepath.Dir(runsc), "gvisor-bin"), ".")
	// The agent is not on this PATH, so the library must build it.
	withGo := func(sh shell) shell {
		return sh.with("PATH="+filepath.Dir(runsc)+":"+os.Getenv("PATH"), "SANDBOX_STATE_DIR="+testenv.TempDir(sh.T))
	}

	t.Run("gets it by a git URL, and runs the first program as root", func(t *testing.T) {
		sh := withGo(p.newModule(t, p.byGit(), program))
		assert.Equal(t, firstProgramOutput, sh.run("go", "run", "."))
	})
	archive := p.byArchive(t)

	t.Run("gets it as an archive, and installs the command", func(t *testing.T) {
		sh := p.newModule(t, archive, program).with("GOBIN=" + bin.dir)
		sh.run("go", "build", "-o", bin.dir+"/", ".", module+"/cmd/sandbox-agent")
		sh.run("go", "install", module+"/cmd/sandbox@"+p.version)
		assert.Contains(t, sh.run(filepath.Join(bin.dir, "sandbox"), "--version"), p.version)
	})
	t.Run("runs both as an ordinary user", func(t *testing.T) {
		home := shell{T: t, dir: testenv.TempDir(t)}
		require.NoError(t, os.Chown(home.dir, ordinaryUser, ordinaryUser))
		run := func(name string, args ...string) string {
			cmd := home.command(append([]string{filepath.Join(bin.dir, name)}, args...)...)
			cmd.Env = []string{"HOME=" + home.dir, "PATH=" + bin.dir + ":/usr/bin"}
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: ordinaryUser, Gid: ordinaryUser}}
			return output(t, cmd)
		}
		assert.Equal(t, firstProgramOutput, run("app"))
		assert.Equal(t, "42", run("sandbox", "run", "--", "python3", "-c", "print(6*7)"))
	})
	t.Run("ships them in a container that has no Go", func(t *testing.T) { inContainers(t, bin.dir) })

	t.Run("vendors it", func(t *testing.T) {
		lean := strings.NewReplacer("/auto", "/gvisor", "auto.Providers()",
			"[]sandbox.Provider{gvisor.New(gvisor.Options{})}")
		sh := withGo(p.newModule(t, archive, map[string]string{"main.go": lean.Replace(program["main.go"])}))
		sh.run("go", "mod", "vendor")
		assert.NoDirExists(t, filepath.Join(sh.dir, "vendor", "k8s.io"))
		assert.Equal(t, firstProgramOutput, sh.with("GOPROXY=off", "GOMODCACHE="+testenv.TempDir(t)).run("go", "run", "."))
	})
	t.Run("writes a provider that passes the suite", func(t *testing.T) {
		testenv.Tool(t, "bwrap")
		sh := p.newModule(t, archive, map[string]string{
			"bubblewrap.go":      read(t, "../../examples/bubblewrap/bubblewrap.go"),
			"bubblewrap_test.go": read(t, "../../examples/bubblewrap/bubblewrap_test.go"),
		})
		assert.Contains(t, sh.run("go", "test", "-v", "-vet=off", "-tags", "sandbox_release", "."),
			"--- PASS: TestConformance/Exec/")
	})
}
