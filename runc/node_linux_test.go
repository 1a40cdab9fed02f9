package runc_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/runc"
)

// Node reads its roots and its environment once, when it starts.
func TestASecretIsBoundUnderARunningNode(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.Tool(t, "node")
	mock := webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, r.Header.Get("Authorization") == "dummy-real-value")
	}), "api.test")
	m := open(t, runc.Options{})
	policy := egress.Policy{Secrets: []egress.Secret{{Name: "KEY"}}}
	sb, err := m.Create(t.Context(), sandbox.Spec{Isolation: sandbox.Container, Image: "host", Egress: policy})
	require.NoError(t, err)

	printed, stdout := io.Pipe()
	defer printed.Close()
	const script = `process.stdin.on("data", () =>
		fetch("https://api.test", {headers: {authorization: process.env.KEY}})
			.then(r => r.text()).catch(String).then(t => console.log(t.trim())))`
	cmd := sandbox.Cmd{OpenStdin: true, Stdout: stdout, Args: []string{"node", "-e", script}}
	node, err := sb.Start(t.Context(), cmd)
	require.NoError(t, err)
	lines := bufio.NewScanner(printed)
	call := func() string {
		require.NoError(t, node.Input(t.Context(), []byte("\n")))
		require.True(t, lines.Scan())
		return lines.Text()
	}
	assert.Contains(t, call(), "egress to api.test:443 denied")

	policy.Allow, policy.Routes, policy.Secrets[0].For = []string{"api.test"}, mock.Routes(), []string{"api.test"}
	policy.Secrets[0].Source = egress.Func(func(context.Context) (string, error) { return "dummy-real-value", nil })
	require.NoError(t, sb.SetEgress(t.Context(), policy))
	assert.Equal(t, "true", call())
}
