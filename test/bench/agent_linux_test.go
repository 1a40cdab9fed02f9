package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/workspace"
)

func BenchmarkShellCall(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		e.spec.Image = "host" // for bash
		sb := e.create()
		call := func() {
			result, err := sb.Shell(sandbox.ShellOptions{}).Run(b.Context(), sandbox.Script{Text: "true"})
			require.NoError(b, err)
			require.Zero(b, result.ExitCode)
		}
		call()
		comparedWith("Exec").atMost(1).compare(b, always(call), always(func() { e.exec(sb, runTrue) }))
	})
}

func BenchmarkUpdateWorkspace(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		dir, sb := manyFiles(b, sized(20_000, 10)), e.create()
		mount := func(sb sandbox.Sandbox) {
			_, err := sb.MountWorkspace(b.Context(), dir, workspace.Options{})
			require.NoError(b, err)
		}
		mount(sb)
		edits := 0
		update := func() (_, _ func()) {
			edits++
			require.NoError(b, os.WriteFile(filepath.Join(dir, "0", "0", "0"), fmt.Append(nil, "edit ", edits), 0o644))
			return func() {
				_, err := sb.UpdateWorkspace(b.Context())
				require.NoError(b, err)
			}, nil
		}
		first := func() (_, _ func()) {
			fresh := e.withConfig(sandbox.Config{}).create()
			return func() { mount(fresh) }, func() { e.close(fresh) }
		}
		comparedWith("the first copy").faster(10).compare(b, update, first)
	})
}

func BenchmarkGrep(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		testenv.Tool(b, "rg")
		source := filepath.Join(runOnHost(b, "go", "env", "GOROOT"), "src", []string{".", "errors"}[sized(0, 1)])
		e.spec.Image, e.spec.Mounts = "host", []sandbox.Mount{{Path: "/source", Snapshot: e.save(source)}}
		sb := e.create()
		const pattern = `func \w*Unwrap\w*\(`
		search := func() {
			matches, _, err := sb.Files().Search(b.Context(), "/source", sandbox.Search{Text: pattern})
			require.NoError(b, err)
			require.NotEmpty(b, matches)
		}
		ripgrep := sandbox.Cmd{Args: []string{"rg", "-n", pattern, "/source"}}
		comparedWith("ripgrep").atMost(3).compare(b, always(search), always(func() { e.exec(sb, ripgrep) }))
	})
}
