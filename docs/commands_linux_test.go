package docs

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// cannotRun matches the commands that wait for a terminal or a client, or need what this machine lacks. Only their
// flags are checked.
var cannotRun = regexp.MustCompile(`^sandbox (serve|mcp|install|build|images push)| -it |--image|s3://`)

func TestTheCommandsWork(t *testing.T) {
	testenv.NeedRoot(t)
	bin, project := testenv.TempDir(t), testenv.TempDir(t)
	require.NoError(t, gobuild.Build(t.Context(), module+"/cmd/sandbox", filepath.Join(bin, "sandbox"), false))
	require.NoError(t, gobuild.Build(t.Context(), module+"/cmd/sandbox-agent", filepath.Join(bin, "sandbox-agent"), false))
	require.NoError(t, os.WriteFile(filepath.Join(project, "Makefile"), []byte("fix:\n\techo fixed >file\n"), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(project, "agent"), []byte("#!/bin/sh\necho done >file\n"), 0o755))
	env := append(os.Environ(), "HOME="+testenv.TempDir(t), "SANDBOX_STATE_DIR="+testenv.TempDir(t), "API_KEY=dummy-value",
		"PATH="+bin+":"+filepath.Dir(testenv.Tool(t, "runsc"))+":"+os.Getenv("PATH"))
	run := func(t *testing.T, dir string, env []string, args ...string) {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir, cmd.Env = dir, env
		output, err := cmd.CombinedOutput()
		assert.NoError(t, err, "%s\n%s", cmd, output)
	}

	eachBlock(t, "sh", func(t *testing.T, block string) {
		run(t, ".", nil, "bash", "-nc", block)
		for line := range strings.Lines(strings.ReplaceAll(block, "\\\n", "")) {
			switch words := strings.Fields(line); {
			case cannotRun.MatchString(line) && words[0] == "sandbox":
				run(t, project, env, "bash", "-c", strings.Replace(line, words[1], words[1]+" --help", 1))
			case strings.HasPrefix(line, "sandbox "), strings.Contains(line, "(sandbox completion"):
				run(t, project, env, "bash", "-ec", line)
			default:
				for _, path := range regexp.MustCompile(`(?: \./|`+module+`/| -[kf] )([\w/.-]+\w)`).FindAllStringSubmatch(line, -1) {
					run(t, "..", nil, "test", "-e", path[1])
				}
			}
		}
	})
	eachBlock(t, "json", func(t *testing.T, block string) {
		var settings struct {
			MCPServers map[string]struct {
				Command string
				Args    []string
			}
		}
		require.NoError(t, json.Unmarshal([]byte(block), &settings))
		for _, server := range settings.MCPServers {
			run(t, project, env, append([]string{filepath.Join(bin, server.Command)}, append(server.Args, "--help")...)...)
		}
	})
}
