package testenv

import (
	"os"
	"path/filepath"
	"testing"
)

// NodePath returns a NODE_PATH in which require finds an npm package that scripts/setup installs.
func NodePath(t testing.TB, pkg string) string {
	t.Helper()
	modules := filepath.Join(toolsDir(), "sdks", "node_modules")
	if _, err := os.Stat(filepath.Join(modules, pkg)); err != nil {
		Skip(t, "%s is not installed; run scripts/setup", pkg)
	}
	return modules
}
