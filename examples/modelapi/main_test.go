package main

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
)

func TestTheGuestUsesAKeyThatItLacks(t *testing.T) {
	testenv.NeedRoot(t)
	t.Setenv("MODEL_API_KEY", "dummy-model-key")
	api := webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "data: accepted=%v\n\n", r.Header.Get("Authorization") == "Bearer dummy-model-key")
	}), "llm.test")
	toMock := policy("llm.test")
	toMock.Routes = api.Routes()

	var out strings.Builder
	require.NoError(t, run(t.Context(), sandbox.Config{
		Providers: []provider.Provider{gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")})},
		StateDir:  t.TempDir(), CacheDir: testenv.CacheDir(t),
	}, toMock, "small", &out))
	assert.Regexp(t, `^my key is sandbox_placeholder_\w+\ndata: accepted=true\n\n$`, out.String())
}
