// Package gittest lets tests compare their results with those of real git.
package gittest

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

// Isolate hides the machine's configuration from git, and returns a new home directory.
func Isolate(t *testing.T) string {
	home := t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("GIT_CONFIG_NOSYSTEM", "1")
	for _, name := range []string{"XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"} {
		t.Setenv(name, "") // so that the variable is restored after the test
		require.NoError(t, os.Unsetenv(name))
	}
	return home
}

// Shell runs a script in dir, and returns its output. The script must succeed.
func Shell(t require.TestingT, dir, script string) string {
	var stderr bytes.Buffer
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", script, output, &stderr)
	return string(output)
}

// FixSeed makes property tests repeatable, unless -rapid.seed names a seed, and keeps them from leaving files.
func FixSeed(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	require.NoError(t, flag.Set("rapid.nofailfile", "true"))
}
