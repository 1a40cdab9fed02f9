package mcp_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/server/mcp"
	"github.com/sandbox/sandbox/tools"
	"github.com/sandbox/sandbox/workspace"
)

func TestACodingAgentsTools(t *testing.T) {
	t.Parallel()
	checkout := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(checkout, ".gitignore"), []byte("deps\n"), 0o644))
	sb := create(t, exampletest.Config(t), sandbox.Spec{User: "user", Dir: sandbox.WorkspaceDir})
	_, err := sb.MountWorkspace(t.Context(), checkout, workspace.Options{})
	require.NoError(t, err)
	var reports []int
	m := connect(t.Context(), t, mcp.New(sb, mcp.Options{
		OnChanges: func(_ context.Context, c *workspace.Changes) { reports = append(reports, len(c.Files())) },
	}))
	shell := func(command string) string { return m.ok(t, "shell", args{"command": command}) }

	assert.Contains(t, shell("mkdir -p src/deep deps; cd src; word=Needle"), "The shell is in /workspace/src.")
	shell(`printf 'a\n%s\n' $word | tee deep/b.go ../deps/c.go`)
	assert.Contains(t, m.fails(t, "shell", args{"command": "sleep 1000", "timeout_seconds": 0.1}), "killed after 100ms")
	assert.Contains(t, shell("echo $word"), "Needle\n")
	assert.Equal(t, []int{0, 1}, reports, "only a call that alters the changes is reported")

	assert.Equal(t, "src/deep/b.go", m.ok(t, "glob", args{"pattern": "**/*.go"}))
	assert.Equal(t, "src/deep/b.go-1-a\nsrc/deep/b.go:2:Needle",
		m.ok(t, "grep", args{"pattern": "needle", "ignore_case": true, "context": 1, "glob": "*.go"}))
	assert.Equal(t, "deps/c.go\nsrc/deep/b.go", m.ok(t, "grep", args{"pattern": "Needle", "files_only": true, "include_ignored": true}))
	assert.Contains(t, m.fails(t, "grep", args{"pattern": "("}), "missing closing )")

	assert.Contains(t, m.ok(t, "write_file", args{"path": ".env", "content": "x"}), ".env cannot reach the user")
	assert.NotContains(t, shell("touch other"), ".env")

	start := func(command string) int {
		number, err := strconv.Atoi(regexp.MustCompile(`\d+`).FindString(m.ok(t, "start_job", args{"command": command})))
		require.NoError(t, err)
		return number
	}
	job := start("echo one; touch /tmp/began; until [ -s /tmp/go ]; do sleep 0.01; done; cat /tmp/go; exit 3")
	shell("until [ -e /tmp/began ]; do sleep 0.01; done")
	assert.Regexp(t, `^one\nJob \d+ is running.$`, m.ok(t, "job_output", args{"job": job, "wait_seconds": 0.2}))
	shell("echo two >/tmp/go")
	assert.Equal(t, "two\nExit status 3.", m.fails(t, "job_output", args{"job": job, "wait_seconds": 60}))
	assert.Contains(t, m.fails(t, "job_output", args{"job": job}), "there is no job")
	assert.Equal(t, "quick\nExit status 0.", m.ok(t, "job_output", args{"job": start("echo quick"), "wait_seconds": 60}))
	assert.Contains(t, m.ok(t, "stop_job", args{"job": start("sleep 1234")}), "has ended")
	m.fails(t, "run_command", args{"command": "pgrep -xf 'sleep 1234'"})
}

type bearer string

func (key bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(r)
}

func TestAClientIsAnsweredWhileTheSandboxIsPending(t *testing.T) {
	set, give := tools.Pending("", tools.Options{})
	site := httptest.NewServer((&mcp.Server{Set: set}).Handler(t.Context(), "dummy-key"))
	defer site.Close()
	progress := make(chan struct{}, 100)
	client := sdk.NewClient(&sdk.Implementation{Name: "test"}, &sdk.ClientOptions{
		ProgressNotificationHandler: func(context.Context, *sdk.ProgressNotificationClientRequest) { progress <- struct{}{} },
	})
	connect := func(key bearer) (*sdk.ClientSession, error) {
		transport := &sdk.StreamableClientTransport{Endpoint: site.URL, HTTPClient: &http.Client{Transport: key}}
		return client.Connect(t.Context(), transport, nil)
	}
	_, err := connect("another")
	require.ErrorContains(t, err, "Unauthorized")
	session, err := connect("dummy-key")
	require.NoError(t, err)
	defer session.Close()

	go func() {
		<-progress
		give(nil, errors.New("open /home/someone/state/lock: permission denied"))
	}()
	call := &sdk.CallToolParams{Meta: sdk.Meta{"progressToken": "1"}, Name: "list_files"}
	result, err := session.CallTool(t.Context(), call)
	require.NoError(t, err)
	assert.Equal(t, "The sandbox has not started: open (a path): permission denied", result.Content[0].(*sdk.TextContent).Text)
}
