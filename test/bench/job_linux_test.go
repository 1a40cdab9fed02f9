package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// A goJob builds and tests a project with an empty cache. The project is one of our dependencies.
type goJob struct{ goroot, project, script string }

func newGoJob(b *testing.B) goJob {
	goroot, project := runOnHost(b, "go", "env", "GOROOT"), filepath.Join(testenv.TempDir(b), "project")
	require.NoError(b,
		os.CopyFS(project, os.DirFS(runOnHost(b, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/spf13/pflag"))))
	script := "go build ./... && go test ./..."
	if testing.Short() {
		script = "go list"
	}
	script = `export PATH="$0/bin:$PATH" GOCACHE="$PWD/../cache" GOENV=off GOFLAGS= ` +
		`GOPROXY=off GOTOOLCHAIN=local CGO_ENABLED=0; ` + script
	return goJob{goroot, project, script}
}

// withToolchain returns e with a spec in which the job can run.
func (j goJob) withToolchain(e engine) engine {
	e.spec.Image, e.spec.Binds = "host", []sandbox.Bind{{Host: j.goroot, Guest: "/goroot"}}
	return e
}

// inNewSandbox copies the project in, and does the job. It includes the start and the end, and so a persistent
// sandbox's save.
func (j goJob) inNewSandbox(e engine) benchSide {
	return always(func() {
		sb := e.create()
		require.NoError(e.b, sb.Files().CopyIn(e.b.Context(), j.project, "/job/project"))
		e.exec(sb, sandbox.Cmd{Args: []string{"sh", "-c", j.script, "/goroot"}, Dir: "/job/project"})
		e.close(sb)
	})
}

// BenchmarkPersistentGoJob sets gVisor over an overlay on the host against gVisor over its own.
func BenchmarkPersistentGoJob(b *testing.B) {
	job := newGoJob(b)
	ephemeral := job.withToolchain(onRuntime(b, "runsc"))
	persistent := ephemeral
	persistent.spec.Persistence = sandbox.Filesystem
	comparedWith("an ephemeral one").atMost(1.3).compare(b, job.inNewSandbox(persistent), job.inNewSandbox(ephemeral))
}

func BenchmarkGoJob(b *testing.B) {
	job := newGoJob(b)
	onEachEngine(b, func(b *testing.B, e engine) {
		// A place that the plain runsc can write, and that is not its tmpfs.
		scratch, err := os.MkdirTemp("/var/tmp", "bench-")
		require.NoError(b, err)
		defer os.RemoveAll(scratch)
		require.NoError(b, os.CopyFS(scratch+"/source", os.DirFS(job.project)))
		command := []string{
			"sh", "-c", `mkdir "$1" && cp -r "$1/../source" "$1/project" && cd "$1/project" && ` + job.script, job.goroot,
			scratch + "/job",
		}
		plain := func() *exec.Cmd { return exec.CommandContext(b.Context(), command[0], command[1:]...) }
		target := comparedWith("the host").atMost(1.05)
		if runtime := e.bareRuntime(); e.program == "runsc" {
			plain = func() *exec.Cmd { return runtime.command(append([]string{"do"}, command...)...) }
			target = comparedWith("runsc do").atMost(1)
		}

		target.compare(b, job.inNewSandbox(job.withToolchain(e)), always(func() {
			output, err := plain().Output()
			require.NoError(b, err, "%s", output)
			require.NoError(b, os.RemoveAll(scratch+"/job"))
		}))
	})
}
