//go:build sandbox_release

package release

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// TestAProgramBuildsUnderGoWork fails with an ambiguous import if go.mod lacks a requirement that pins.go explains.
func TestAProgramBuildsUnderGoWork(t *testing.T) {
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	published := publish(t)

	for _, name := range []string{"gvisor", "auto"} {
		pkg := module + "/" + name
		program := "package main\n\nimport _ \"" + pkg + "\"\n\nfunc main() {}\n"

		t.Run(name+" from a checkout in the workspace", func(t *testing.T) {
			sh := shell{T: t, dir: testenv.TempDir(t)}.with("GOWORK=off", "CGO_ENABLED=0")
			sh.run("go", "mod", "init", "example.test/app")
			sh.write("main.go", program)
			inWorkspace(sh, checkout).run("go", "build", "-o", os.DevNull, ".")
		})
		// An ambiguous import is found while packages are loaded, so listing them spares a second build.
		t.Run(name+" as a dependency", func(t *testing.T) {
			sh := published.newModule(t, published.byGit(), map[string]string{"main.go": program})
			assert.Contains(t, inWorkspace(sh).run("go", "list", "-deps", "."), pkg)
		})
	}
}

// inWorkspace writes a go.work file that uses the module in sh's directory and the modules in otherDirs. It returns
// a shell whose go command obeys that file.
func inWorkspace(sh shell, otherDirs ...string) shell {
	sh = sh.with("GOWORK=" + filepath.Join(sh.dir, "go.work"))
	sh.run(append([]string{"go", "work", "init", "."}, otherDirs...)...)
	return sh
}
