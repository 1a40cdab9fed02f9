package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testenv"
)

// BenchmarkGoJob copies a project in, and builds and tests it with an empty cache. The project is one of our dependencies.
func BenchmarkGoJob(b *testing.B) {
	goroot, project := runOnHost(b, "go", "env", "GOROOT"), filepath.Join(testenv.TempDir(b), "project")
	require.NoError(b, os.CopyFS(project, os.DirFS(runOnHost(b, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/spf13/pflag"))))
	script := "go build ./... && go test ./..."
	if testing.Short() {
		script = "go list"
	}
	script = `export PATH="$0/bin:$PATH" GOCACHE="$PWD/../cache" GOENV=off GOFLAGS= GOPROXY=off GOTOOLCHAIN=local CGO_ENABLED=0; ` + script

	onEachEngine(b, func(b *testing.B, e engine) {
		// A place that the plain runsc can write, and that is not its tmpfs.
		scratch, err := os.MkdirTemp("/var/tmp", "bench-")
		require.NoError(b, err)
		defer os.RemoveAll(scratch)
		require.NoError(b, os.CopyFS(scratch+"/source", os.DirFS(project)))
		command := []string{"sh", "-c", `mkdir "$1" && cp -r "$1/../source" "$1/project" && cd "$1/project" && ` + script, goroot, scratch + "/job"}
		plain := func() *exec.Cmd { return exec.CommandContext(b.Context(), command[0], command[1:]...) }
		target := beside("the host").atMost(1.05)
		if runtime := e.bare(); e.program == "runsc" {
			plain, target = func() *exec.Cmd { return runtime.command(append([]string{"do"}, command...)...) }, beside("runsc do").atMost(1)
		}

		e.spec.Image, e.spec.Binds = "host", []sandbox.Bind{{Host: goroot, Guest: "/goroot"}}
		target.compare(b, always(func() {
			sb := e.create()
			require.NoError(b, sb.Files().CopyIn(b.Context(), project, "/job/project"))
			e.exec(sb, sandbox.Cmd{Args: []string{"sh", "-c", script, "/goroot"}, Dir: "/job/project"})
			e.close(sb)
		}), always(func() {
			output, err := plain().Output()
			require.NoError(b, err, "%s", output)
			require.NoError(b, os.RemoveAll(scratch+"/job"))
		}))
	})
}
