//go:build !sandbox_kubernetes

package mcp_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/server/mcp"
)

func TestTheModelGoesOnAfterItsSandboxDies(t *testing.T) {
	testenv.NeedRoot(t)
	cfg := exampletest.Config(t)
	server := mcp.New(create(t, cfg, sandbox.Spec{KeepFiles: true, Limits: sandbox.Limits{Memory: 256 << 20}}),
		mcp.Options{})
	m := connect(t.Context(), t, server)
	m.shell(t, "echo first >/tmp/notes")
	m.ok(t, "snapshot", args{"files_only": true})
	m.shell(t, "echo second >/tmp/notes; truncate -s 1G /tmp/big")

	// Whether this costs the process or the whole sandbox is up to the engine.
	assert.Contains(t, m.fails(t, "run_command", args{"command": `python3 -c 'open("/tmp/big", "rb").read()'`}), "memory")
	assert.Contains(t, m.shell(t, "rm /tmp/big; cat /tmp/notes"), "second")

	killed := server.Sandbox()
	processes := testenv.ProcessesOf(killed.Info().ID)
	require.NotEmpty(t, processes)
	for _, pid := range processes {
		testenv.Kill(pid)
	}
	<-killed.Done()
	assert.Regexp(t, `(?s)^second\n.*started again with all its files`, m.shell(t, "cat /tmp/notes"))
	m.ok(t, "rollback", args{"snapshot": "snapshot-1"})
	assert.Contains(t, m.shell(t, "cat /tmp/notes"), "first")

	require.NoError(t, server.Sandbox().SetLifetime(time.Nanosecond))
	<-server.Sandbox().Done()
	assert.Contains(t, m.fails(t, "run_command", args{"command": "true"}), "Ask the user", "a lifetime is not dodged")
}
