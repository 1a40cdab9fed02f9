package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/sandboxtest"
)

func post(t *testing.T, service http.Handler, program string) (status int, got answer) {
	server := httptest.NewServer(service)
	defer server.Close()
	response, err := server.Client().Post(server.URL+"/run", "text/x-python", strings.NewReader(program))
	require.NoError(t, err)
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		require.NoError(t, json.NewDecoder(response.Body).Decode(&got))
	}
	return response.StatusCode, got
}

// Not every engine has Python, so the interpreter here only prints its program.
func TestOnTheTaggedEngine(t *testing.T) {
	spec := sandbox.Spec{Image: sandboxtest.Build(t, "../quickstart/snoop"), Isolation: sandboxtest.Provider().Isolation()}
	_, got := post(t, newService(sandboxtest.Manager(t), spec, "snoop", time.Minute), "text")
	assert.Equal(t, answer{Stdout: "read /tmp/main.py: text\n"}, got)
}

func TestPython(t *testing.T) {
	testenv.NeedRoot(t)
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")})},
		StateDir:  t.TempDir(), CacheDir: testenv.CacheDir(t),
	})
	require.NoError(t, err)
	defer m.Close()

	post := func(timeout time.Duration, program string) (int, answer) {
		spec := sandbox.Spec{Image: "host", Limits: sandbox.Limits{Memory: 256 << 20}}
		return post(t, newService(m, spec, "python3", timeout), program)
	}
	_, got := post(time.Minute, "print(6*7)")
	assert.Equal(t, answer{Stdout: "42\n"}, got)
	_, got = post(time.Minute, `x = b"a" * (1 << 30)`)
	assert.True(t, got.OutOfMemory)
	_, got = post(100*time.Millisecond, "while True: pass")
	assert.True(t, got.TimedOut)
	status, _ := post(time.Minute, strings.Repeat("#", maxProgram+1))
	assert.Equal(t, http.StatusRequestEntityTooLarge, status)
}
