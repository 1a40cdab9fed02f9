//go:build linux

package nested

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var someVariables = map[string]string{"A": "ours", "B": "ours"}

// edited writes text to config.json in a new working directory, and returns what addTrust makes of it.
func edited(t *testing.T, text string, args ...string) (string, error) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("config.json", []byte(text), 0o600))
	editErr := addTrust(args, someVariables)
	after, err := os.ReadFile("config.json")
	require.NoError(t, err)
	return string(after), editErr
}

func TestAContainerGetsTheMountAndKeepsItsOwnSettings(t *testing.T) {
	const before = `{"new": 18446744073709551615, "mounts": [{"destination": "/dev"}], "process": {"env": ["A=own"]}}`
	for _, args := range [][]string{
		{"--root", "/run/x", "create", "--bundle", ".", "id"}, {"run", "--bundle=.", "id"}, {"create", "id"},
	} {
		after, err := edited(t, before, args...)
		require.NoError(t, err)
		assert.JSONEq(t, `{"new": 18446744073709551615, "mounts": [{"destination": "/dev"}, `+trustMount+`],
			"process": {"env": ["A=own", "B=ours"]}}`, after)
		assert.Contains(t, after, "18446744073709551615")
	}
}

func TestAContainerIsKilledAsReadilyAsItsEngine(t *testing.T) {
	for asked, want := range map[string]string{"0": "1000", "-500": "-500"} {
		after, err := edited(t, `{"process": {"oomScoreAdj": `+asked+`}}`, "create", "id")
		require.NoError(t, err)
		assert.Contains(t, after, `"oomScoreAdj":`+want+"}")
	}
}

func TestAFurtherProcessGetsOnlyTheVariables(t *testing.T) {
	after, err := edited(t, `{"cwd": "/"}`, "exec", "--process", "config.json", "id")
	require.NoError(t, err)
	assert.JSONEq(t, `{"cwd": "/", "env": ["A=ours", "B=ours"]}`, after)
}

func TestOtherCommandsChangeNothing(t *testing.T) {
	for _, args := range [][]string{
		nil, {"--version"}, {"delete", "id"}, {"exec", "id", "sh"},
		{"delete", "--force", "run"}, {"exec", "id", "mkdir", "-p", "config.json"},
	} {
		after, err := edited(t, "{}", args...)
		require.NoError(t, err)
		assert.Equal(t, "{}", after, "%q", args)
	}
}

func TestABrokenBundleIsRefused(t *testing.T) {
	for _, text := range []string{"", "null", `{"mounts": 1}`, `{"process": {"env": {}}}`} {
		after, err := edited(t, text, "create", "id")
		assert.ErrorContains(t, err, "config.json")
		assert.Equal(t, text, after)
	}
}

func TestRuncComesBeforeCrun(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	_, err := findRuntime([]string{first, second})
	assert.ErrorContains(t, err, "neither runc nor crun")
	for _, program := range []string{filepath.Join(first, "crun"), filepath.Join(second, "runc")} {
		require.NoError(t, os.WriteFile(program, nil, 0o755))
		found, err := findRuntime([]string{first, second})
		require.NoError(t, err)
		assert.Equal(t, program, found)
	}
}
